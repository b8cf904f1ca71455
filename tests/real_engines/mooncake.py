"""Drains one of two engines that share a real Mooncake store, and writes down what moved.

Mooncake's client listens on every interface, so this runs in a network namespace of its own.
"""

import asyncio
import json
import secrets
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from harness.engines.install import BIN
from harness.engines.servers import bring_up_loopback, server
from harness.etcd import Member
from harness.processes import free_port
from tests.real_engines.drains import drain_midway
from tests.real_engines.fleet import START_SECONDS, Engine, connector


async def start_engines(stack, libraries):
    rpc_port, metrics_port = free_port(), free_port()
    command = [
        *(BIN / "mooncake_master", "--rpc_address=127.0.0.1", f"--rpc_port={rpc_port}"),
        *("--metrics_host=127.0.0.1", f"--metrics_port={metrics_port}"),
    ]
    master = stack.enter_context(server("mooncake", command, LD_LIBRARY_PATH=libraries))
    await master.answers(f"http://127.0.0.1:{metrics_port}/health")

    config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "mooncake.json"
    store = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": f"127.0.0.1:{rpc_port}",
        "protocol": "tcp",
        "device_name": "",
        "global_segment_size": "512MB",
        "local_buffer_size": "128MB",
    }
    config.write_text(json.dumps(store))
    environment = {"MOONCAKE_CONFIG_PATH": str(config), "LD_LIBRARY_PATH": libraries}
    key = secrets.token_hex(8)
    engines = [Engine(key), Engine(key)]
    async with asyncio.TaskGroup() as starting:
        for index, engine in enumerate(engines):
            transfer = connector("MooncakeStoreConnector", {"lookup_rpc_port": engine.pool_port})
            name = f"vllm-mooncake-{index}"
            starting.create_task(engine.start(stack, name, transfer, **environment))
    return engines


async def main(libraries, result):
    bring_up_loopback()
    with ExitStack() as stack:
        async with asyncio.timeout(START_SECONDS):
            engines = await start_engines(stack, libraries)
        async with Member() as etcd:
            move = await drain_midway(engines, etcd, "warmup", "chat-streamed")
    figures = {
        "prompt_tokens": move.last_turn.prompt_tokens,
        "next_cached_tokens": move.next_turn.cached_tokens,
        "ahead": asdict(move.ahead),
        "during": asdict(move.during),
    }
    Path(result).write_text(json.dumps(figures))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
