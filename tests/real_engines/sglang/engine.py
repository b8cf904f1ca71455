"""A real SGLang server on the CPU. Some of its sockets ignore `--host`, so it needs a namespace."""

import asyncio
import json
import os
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from harness.engines.install import MODEL_DIR
from harness.engines.servers import Server, get, server
from harness.processes import free_port, until
from tests.real_engines.endpoint import Endpoint
from tests.real_engines.fleet import MODEL, START_SECONDS
from tests.real_engines.sglang.install import PYTHON, is_installed, mooncake_libraries

KEY = "engine-key"
# Both are small, so that a test can fill them.
RUNNING_REQUESTS, QUEUED_REQUESTS = 2, 2
CACHE_TOKENS = 8192
# It caches single tokens, so any two prompts share the chat template's start and a few words.
TEMPLATE_TOKENS = 40
# It takes minutes on a CPU, so it lasts until its client hangs up.
ENDLESS = {"model": MODEL, "prompt": "Once", "max_tokens": 3000, "ignore_eos": True}
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).with_name("stand_ins")),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",
    # Once a cache's free pages are scattered, a prompt takes a transfer for each page and layer.
    # By default Mooncake's TCP transport rejects those that its queue has no room for.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "60000",
    # Or it wants a NUMA node for each rank.
    "SGLANG_CPU_OMP_THREADS_BIND": "|".join([str(min(os.sched_getaffinity(0)))] * 2),
}


def two_free_ports():
    """The first of two in a row, since the second rank takes the port after the first's."""
    port = free_port()
    while (following := free_port()) != port + 1:
        port = following
    return port


@dataclass
class Engine(Endpoint):
    ranks: int = 1
    # The host in its events' endpoint, which decides whether it binds or connects.
    events_host: str = "127.0.0.1"
    key: str = KEY
    # A chat template in place of the model's own.
    template: Path | None = None
    events_port: int = field(default_factory=two_free_ports)
    replay_port: int = field(default_factory=two_free_ports)
    # Where a decode engine finds this one, if its role is prefill.
    bootstrap_port: int = field(default_factory=free_port)
    process: Server | None = None
    _stack: ExitStack = field(default_factory=ExitStack)
    worker_flags = ()

    async def start(self):
        assert is_installed(), "first run: python -m tests.real_engines.sglang.install"
        libraries = (
            {"LD_LIBRARY_PATH": str(await asyncio.to_thread(mooncake_libraries))}
            if self.role
            else {}
        )
        process = server(f"sglang-{self.port}", self._command(), **ENVIRONMENT, **libraries)
        async with asyncio.timeout(START_SECONDS):
            self.process = self._stack.enter_context(process)
            await self.process.answers(f"{self.url}/health")

    def stop(self):
        self._stack.close()

    async def __aenter__(self):
        try:
            await self.start()
        except BaseException:
            self.stop()
            raise
        return self

    async def __aexit__(self, *_):
        self.stop()

    async def load(self, name):
        """A figure of the present load, which its metrics give only now and then."""
        async with self.client() as http, http.get("/v1/loads") as reply:
            return sum(rank[f"num_{name}"] for rank in (await reply.json())["loads"])

    async def computed_tokens(self):
        """A decode engine's scheduler knows best. Another's also counts each health check."""
        if self.role == "decode":
            return await self.metric("realtime_tokens_total", mode="prefill_compute")
        return await self.metric("prompt_tokens_total") - await self.metric("cached_tokens_total")

    async def holds_blocks(self):
        """For a request. Blocks that are only cached do not count."""
        return await self.load("used_tokens") > 0

    async def has_load(self, running, waiting=0):
        async def has():
            found = await self.load("running_reqs"), await self.load("waiting_reqs")
            return found == (running, waiting)

        await until(has, seconds=60)

    @asynccontextmanager
    async def full(self):
        """Takes every place in the batch and in the queue, with requests that bypass the router."""
        async with self.client() as http:
            held = []
            for count in range(1, RUNNING_REQUESTS + QUEUED_REQUESTS + 1):
                held.append(asyncio.create_task(http.post("/v1/completions", json=ENDLESS)))
                await self.has_load(min(count, RUNNING_REQUESTS), max(0, count - RUNNING_REQUESTS))
            try:
                yield
            finally:
                for request in held:
                    request.cancel()
                await asyncio.wait(held)
        await self.has_load(0)

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(await get(f"{self.url}/metrics"))
            for sample in family.samples
            if sample.name == f"sglang:{name}" and labels.items() <= sample.labels.items()
        )

    def client(self):
        headers = {"authorization": f"Bearer {self.key}"}
        return aiohttp.ClientSession(self.url, headers=headers, raise_for_status=True)

    def _command(self):
        events = {
            "publisher": "zmq",
            "endpoint": f"tcp://{self.events_host}:{self.events_port}",
            "replay_endpoint": f"tcp://127.0.0.1:{self.replay_port}",
        }
        return [
            *(PYTHON, "-m", "sglang.launch_server", f"--model-path={MODEL_DIR}"),
            *(f"--served-model-name={MODEL}", "--host=127.0.0.1", f"--port={self.port}"),
            *("--device=cpu", "--attention-backend=torch_native", "--sampling-backend=pytorch"),
            *("--dtype=float32", "--disable-overlap-schedule", "--grammar-backend=none"),
            *(f"--max-total-tokens={CACHE_TOKENS}", "--context-length=4096"),
            *("--mem-fraction-static=0.5", "--skip-server-warmup", f"--api-key={self.key}"),
            *("--enable-cache-report", "--enable-metrics", f"--dp-size={self.ranks}"),
            "--sleep-on-idle",  # Or it spins on a whole core.
            f"--max-running-requests={RUNNING_REQUESTS}",
            f"--max-queued-requests={QUEUED_REQUESTS}",
            *("--kv-events-config", json.dumps(events)),
            *([f"--chat-template={self.template}"] if self.template else []),
            *(self._role_flags() if self.role else []),
        ]

    def _role_flags(self):
        """Mooncake over TCP needs no GPU, whereas SGLang gives NIXL the cache as GPU memory."""
        yield f"--disaggregation-mode={self.role}"
        yield "--disaggregation-transfer-backend=mooncake_tcp"
        if self.role == "prefill":
            yield f"--disaggregation-bootstrap-port={self.bootstrap_port}"
        else:
            yield "--disaggregation-decode-enable-radix-cache"


@asynccontextmanager
async def running(engines):
    async with AsyncExitStack() as stack:
        async with asyncio.TaskGroup() as starting:
            for engine in engines:
                starting.create_task(stack.enter_async_context(engine))
        yield engines
