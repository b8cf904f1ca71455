"""Two real vLLM engines on the CPU that share an LMCache pool, all on loopback.

`python -m tests.real_engines.fleet` runs them until Ctrl-C and prints the flags that front them.
"""

import asyncio
import json
import operator
import os
import secrets
import signal
import subprocess
import tempfile
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.real_engines.install import BIN, CACHE, MODEL_DIR, is_installed
from tests.support.processes import free_port

MODEL = "smol"
BLOCK_TOKENS = 32
CHUNK_TOKENS = 256
# About two minutes on two idle cores.
START_SECONDS = 900
LOGS = CACHE / "logs"

ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",  # Or vLLM probes a public address to find its own.
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONHASHSEED": "0",  # Both engines must hash a chunk alike.
}

# Kills its process group when standard input closes, as it does however the parent ends.
TETHER = 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@" </dev/null'


@dataclass
class Counters:
    """vLLM's own count of prompt tokens by their source, and LMCache's of the chunks it holds."""

    computed_tokens: int = 0
    local_hit_tokens: int = 0
    pool_hit_tokens: int = 0
    host_memory_chunks: int = 0

    @property
    def prompt_tokens(self):
        return self.computed_tokens + self.local_hit_tokens + self.pool_hit_tokens

    def __sub__(self, earlier):
        return Counters(*map(operator.sub, astuple(self), astuple(earlier)))


@dataclass
class Node:
    """An engine and the LMCache server beside it."""

    key: str
    port: int = field(default_factory=free_port)
    events_port: int = field(default_factory=free_port)
    replay_port: int = field(default_factory=free_port)
    pool_port: int = field(default_factory=free_port)
    pool_http_port: int = field(default_factory=free_port)

    @property
    def name(self):
        return f"127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"http://{self.name}"

    @property
    def pool_url(self):
        return f"http://127.0.0.1:{self.pool_http_port}"

    async def counters(self):
        tokens = {
            sample.labels["source"]: int(sample.value)
            for family in text_string_to_metric_families(await get(f"{self.url}/metrics"))
            for sample in family.samples
            if sample.name == "vllm:prompt_tokens_by_source_total"
        }
        return Counters(
            computed_tokens=tokens["local_compute"],
            local_hit_tokens=tokens["local_cache_hit"],
            pool_hit_tokens=tokens["external_kv_transfer"],
            host_memory_chunks=(await self._storage())["l1_manager"]["total_object_count"],
        )

    async def has_shared_its_chunks(self):
        stores = (await self._storage())["store_controller"]
        return stores["pending_keys_count"] == stores["in_flight_task_count"] == 0

    async def _storage(self):
        return json.loads(await get(f"{self.pool_url}/status"))["storage_manager"]


async def get(url):
    async with aiohttp.request("GET", url, raise_for_status=True) as reply:
        return await reply.text()


def lmcache_command(node, shared_dir):
    return [
        *(BIN / "lmcache", "server", f"--instance-id=node-{node.port}"),
        *("--host=127.0.0.1", f"--port={node.pool_port}"),
        *("--http-host=127.0.0.1", f"--http-port={node.pool_http_port}"),
        *("--l1-size-gb=1", "--no-l1-use-lazy", "--eviction-policy=LRU"),
        *(f"--chunk-size={CHUNK_TOKENS}", "--supported-transfer-mode=auto"),
        *("--l2-adapter", json.dumps({"type": "fs", "base_path": shared_dir})),
    ]


def vllm_command(node):
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": f"tcp://127.0.0.1:{node.events_port}",
        "replay_endpoint": f"tcp://127.0.0.1:{node.replay_port}",
    }
    transfer = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": node.pool_port,
        },
    }
    return [
        *(BIN / "vllm", "serve", MODEL_DIR, f"--served-model-name={MODEL}"),
        *("--host=127.0.0.1", f"--port={node.port}", f"--api-key={node.key}"),
        *("--dtype=bfloat16", "--enforce-eager", "--max-model-len=4096", "--max-num-seqs=8"),
        *("--kv-cache-memory-bytes=400000000", "--gpu-memory-utilization=0.1"),
        *(f"--block-size={BLOCK_TOKENS}", "--enable-prefix-caching"),
        *("--enable-prompt-tokens-details", "--enable-scale-out"),
        *("--enable-auto-tool-choice", "--tool-call-parser=hermes"),
        *("--kv-events-config", json.dumps(events), "--kv-transfer-config", json.dumps(transfer)),
    ]


@dataclass
class Server:
    popen: subprocess.Popen
    log: Path

    async def answers(self, url):
        while True:
            assert self.popen.poll() is None, f"{self.log} ends:\n{self.log.read_text()[-4000:]}"
            with suppress(aiohttp.ClientError):
                return await get(url)
            await asyncio.sleep(0.5)


@contextmanager
def server(name, command, **environment):
    """Runs a command in a process group of its own, since vLLM's children outlive their parent."""
    LOGS.mkdir(exist_ok=True)
    log = LOGS / f"{name}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            ["sh", "-c", TETHER, name, *command],
            env=os.environ | ENVIRONMENT | environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as popen,
    ):
        try:
            yield Server(popen, log)
        finally:
            popen.terminate()  # Gently first, so that it frees its shared memory.
            with suppress(subprocess.TimeoutExpired):
                popen.wait(30)


@asynccontextmanager
async def running_fleet():
    """Yields two nodes that are ready to serve, and stops them on leaving."""
    assert is_installed(), "first run: python -m tests.real_engines.install"
    key = secrets.token_hex(8)
    nodes = [Node(key), Node(key)]
    with ExitStack() as stack:
        shared_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvhome-pool-"))

        async def start(index, node):
            pool = server(f"lmcache-{index}", lmcache_command(node, shared_dir))
            await stack.enter_context(pool).answers(f"{node.pool_url}/status")
            # vLLM takes its inner ports upward from VLLM_PORT.
            inner_ports = [free_port() for _ in range(20)]
            engine = server(f"vllm-{index}", vllm_command(node), VLLM_PORT=str(inner_ports[0]))
            await stack.enter_context(engine).answers(f"{node.url}/health")

        async with asyncio.timeout(START_SECONDS), asyncio.TaskGroup() as starting:
            for index, node in enumerate(nodes):
                starting.create_task(start(index, node))
        yield nodes


def serve_flags(nodes):
    """The flags of `kvhome serve` that name these nodes."""
    return [f"--engine-key={nodes[0].key}", *(f"--node={n.url},pool={n.pool_url}" for n in nodes)]


async def main():
    stop = asyncio.Event()
    async with running_fleet() as nodes:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        print("kvhome serve --pool=lmcache", *serve_flags(nodes), flush=True)
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(main())
