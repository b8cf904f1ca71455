"""Two real vLLM engines on the CPU that share an LMCache pool, all on loopback.

`python -m tests.real_engines.fleet` runs them until Ctrl-C and prints the flags that front them.
"""

import asyncio
import json
import operator
import secrets
import signal
import tempfile
from contextlib import ExitStack, asynccontextmanager
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from harness.engines.install import BIN, MODEL_DIR, is_installed
from harness.engines.servers import Server, get, server
from harness.processes import free_port, until
from tests.real_engines.endpoint import Endpoint

MODEL = "smol"
BLOCK_TOKENS = 32
CHUNK_TOKENS = 256
# The cache is small, so that a test can fill it. Its bytes hold this many tokens in either type.
CACHE_TOKENS = 8672
CACHE_BYTES = {"bfloat16": 200_000_000, "float32": 400_000_000}
# About two minutes on two idle cores.
START_SECONDS = 900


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
class Engine(Endpoint):
    key: str
    events_port: int = field(default_factory=free_port)
    replay_port: int = field(default_factory=free_port)
    # Where the pool's connector is reached.
    pool_port: int = field(default_factory=free_port)
    # The default is float32, since bfloat16 is slow on a CPU with no instructions for it.
    dtype: str = "float32"
    # A chat template in place of the model's own.
    template: Path | None = None
    model_dir: Path = MODEL_DIR
    more_flags: tuple[str, ...] = ()
    process: Server | None = None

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
        )

    async def computed_tokens(self):
        return (await self.counters()).computed_tokens

    async def holds_blocks(self):
        """For a request. Blocks that are only cached do not count."""
        return await self.metric("kv_cache_usage_perc") > 0

    async def metric(self, name):
        """The sum of the samples that have this name."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(await get(f"{self.url}/metrics"))
            for sample in family.samples
            if sample.name == f"vllm:{name}"
        )

    async def start(self, stack, log_name, transfer, **environment):
        # vLLM takes its inner ports upward from VLLM_PORT.
        inner_ports = [free_port() for _ in range(20)]
        command = vllm_command(self, transfer)
        engine = server(log_name, command, VLLM_PORT=str(inner_ports[0]), **environment)
        self.process = stack.enter_context(engine)
        await self.process.answers(f"{self.url}/health")


@dataclass
class Node(Engine):
    """An engine and the LMCache server beside it."""

    shared_dir: str = ""
    pool_http_port: int = field(default_factory=free_port)

    @property
    def pool_url(self):
        return f"http://127.0.0.1:{self.pool_http_port}"

    @property
    def flag(self):
        return f"{super().flag},pool={self.pool_url}"

    @property
    def worker_flags(self):
        return "--pool=lmcache", f"--pool-url={self.pool_url}"

    async def counters(self):
        chunks = (await self._storage())["l1_manager"]["total_object_count"]
        return replace(await super().counters(), host_memory_chunks=chunks)

    async def empty_pool(self):
        await until(self.has_shared_its_chunks)
        url = f"{self.pool_url}/cache/clear"
        async with aiohttp.request("POST", url, json={}, raise_for_status=True):
            for chunk in Path(self.shared_dir).iterdir():
                chunk.unlink()

    async def has_shared_its_chunks(self):
        stores = (await self._storage())["store_controller"]
        return stores["pending_keys_count"] == stores["in_flight_task_count"] == 0

    async def _storage(self):
        return json.loads(await get(f"{self.pool_url}/status"))["storage_manager"]

    async def start_with_pool(self, stack, name):
        pool = server(f"lmcache-{name}", lmcache_command(self))
        await stack.enter_context(pool).answers(f"{self.pool_url}/status")
        address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": self.pool_port}
        await self.start(stack, f"vllm-{name}", connector("LMCacheMPConnector", address))


def lmcache_command(node):
    return [
        *(BIN / "lmcache", "server", f"--instance-id=node-{node.port}"),
        *("--host=127.0.0.1", f"--port={node.pool_port}"),
        *("--http-host=127.0.0.1", f"--http-port={node.pool_http_port}"),
        *("--l1-size-gb=1", "--no-l1-use-lazy", "--eviction-policy=LRU"),
        *(f"--chunk-size={CHUNK_TOKENS}", "--supported-transfer-mode=auto"),
        *("--l2-adapter", json.dumps({"type": "fs", "base_path": node.shared_dir})),
    ]


def connector(name, settings):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": settings}


def vllm_command(node, transfer):
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": f"tcp://127.0.0.1:{node.events_port}",
        "replay_endpoint": f"tcp://127.0.0.1:{node.replay_port}",
    }
    return [
        *(BIN / "vllm", "serve", node.model_dir, f"--served-model-name={MODEL}"),
        *("--host=127.0.0.1", f"--port={node.port}", f"--api-key={node.key}"),
        *(f"--dtype={node.dtype}", "--enforce-eager", "--max-model-len=4096", "--max-num-seqs=8"),
        *(f"--kv-cache-memory-bytes={CACHE_BYTES[node.dtype]}", "--gpu-memory-utilization=0.1"),
        *(f"--block-size={BLOCK_TOKENS}", "--enable-prefix-caching"),
        *("--enable-prompt-tokens-details", "--enable-scale-out"),
        *("--enable-auto-tool-choice", "--tool-call-parser=hermes"),
        *("--kv-events-config", json.dumps(events), "--kv-transfer-config", json.dumps(transfer)),
        *([f"--chat-template={node.template}"] if node.template else []),
        *node.more_flags,
    ]


@asynccontextmanager
async def running_fleet(roles=(None, None), **settings):
    """Yields two nodes that are ready to serve, and stops them on leaving."""
    assert is_installed(), "first run: python -m harness.engines.install"
    key = secrets.token_hex(8)
    with ExitStack() as stack:
        shared_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvhome-pool-"))
        nodes = [Node(key, shared_dir=shared_dir, role=role, **settings) for role in roles]
        async with asyncio.timeout(START_SECONDS), asyncio.TaskGroup() as starting:
            for index, node in enumerate(nodes):
                starting.create_task(node.start_with_pool(stack, node.role or index))
        yield nodes


def serve_flags(nodes):
    """The flags of `kvhome serve` that name these nodes."""
    return [f"--engine-key={nodes[0].key}", *(node.flag for node in nodes)]


async def main():
    stop = asyncio.Event()
    async with running_fleet() as nodes:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        print("kvhome serve --pool=lmcache", *serve_flags(nodes), flush=True)
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(main())
