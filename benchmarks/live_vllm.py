"""Two real vLLM engines on the CPU, with no pool."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from benchmarks.overload.agents import MODEL
from benchmarks.routers import HOST
from harness.engines import nixl
from harness.engines.install import BIN, MODEL_DIR, is_installed
from harness.engines.servers import server
from harness.processes import free_port

ENGINES = 2
DESCRIPTION = f"{ENGINES} vLLM engines that run SmolLM2-135M"
# Keys and values of 30 layers, with 3 heads of 64 numbers of 4 bytes.
TOKEN_BYTES = 2 * 30 * 3 * 64 * 4
# vLLM takes its inner ports upward from VLLM_PORT, and needs no more than this.
INNER_PORTS = 20
# Starting takes about two minutes on two idle cores, and far longer on busy ones.
START_SECONDS = 900


@asynccontextmanager
async def engines(
    cache_tokens: int, *flags: str, with_nixl: bool = False
) -> AsyncIterator[list[str]]:
    """Their URLs. With NIXL, the first is for prefill."""
    if not is_installed():
        sys.exit("The engines are not installed: run `make bench-engines`.")
    with ExitStack() as stack:
        servers = {}
        for number in range(ENGINES):
            port, inner_port, *_ = (free_port() for _ in range(1 + INNER_PORTS))
            environment = {"VLLM_PORT": str(inner_port)} | (nixl.environment() if with_nixl else {})
            command = [*_command(port, cache_tokens), *flags]
            if with_nixl:
                transfer = nixl.transfer("decode" if number else "prefill")
                command.append(f"--kv-transfer-config={json.dumps(transfer)}")
            engine = server(f"vllm-benchmark-{number}", command, **environment)
            servers[f"http://{HOST}:{port}"] = stack.enter_context(engine)
        async with asyncio.timeout(START_SECONDS):
            for url, running in servers.items():
                await running.answers(f"{url}/health")
        yield list(servers)


def _command(port: int, cache_tokens: int) -> list[str]:
    """In float32, since bfloat16 is slow on a CPU with no instructions for it."""
    return [
        *(str(BIN / "vllm"), "serve", str(MODEL_DIR), f"--served-model-name={MODEL}"),
        *(f"--host={HOST}", f"--port={port}", "--dtype=float32", "--enforce-eager"),
        *("--max-model-len=4096", "--max-num-seqs=8", "--gpu-memory-utilization=0.1"),
        *(f"--kv-cache-memory-bytes={cache_tokens * TOKEN_BYTES}", "--block-size=32"),
        *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
    ]
