"""Overload on two real vLLM engines on the CPU, with small caches and no pool."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

import cyclopts
import uvloop

from benchmarks.overload.agents import MODEL, Load, Target, play
from benchmarks.overload.figures import KVHOME, Figures, report
from benchmarks.page import publish
from benchmarks.routers import HOST, Kvhome
from harness.engines.install import BIN, MODEL_DIR, is_installed
from harness.engines.servers import server
from harness.processes import free_port

ENGINES = 2
# Each cache holds about six sessions, and takes a CPU well under a minute to fill.
CACHE_TOKENS = 8_192
# Keys and values of 30 layers, with 3 heads of 64 numbers of 4 bytes.
TOKEN_BYTES = 2 * 30 * 3 * 64 * 4
# vLLM takes its inner ports upward from VLLM_PORT, and needs no more than this.
INNER_PORTS = 20
# Starting takes about two minutes on two idle cores, and far longer on busy ones.
START_SECONDS = 900


@dataclass(frozen=True, kw_only=True)
class SmallLoad(Load):
    """Over twice what the caches hold. With the engines' start, two runs take about six minutes."""

    agents: int = 30
    prompt_tokens: int = 800
    turns: int = 20
    pause_seconds: float = 1
    seconds: float = 100


def main(*, load: SmallLoad | None = None) -> None:
    """Overload sticky routing, then kvhome. A run with no flags rewrites docs/benchmarks.md.

    Example: `python -m benchmarks.overload_vllm --agents 36`
    """
    if not is_installed():
        sys.exit("The engines are not installed: run `make bench-engines`.")
    load = load or SmallLoad()
    engines = f"{ENGINES} vLLM engines that run SmolLM2-135M"
    text = report(uvloop.run(_measure(load)), load, engines, ENGINES * CACHE_TOKENS)
    print(text)
    if load == SmallLoad():
        publish("overload-vllm", text)


async def _measure(load: Load) -> dict[str, Figures]:
    """Each run has words of its own, so the second gains nothing from the first."""
    async with _engines() as urls:
        sticky = await play(Target(urls), load)
        async with Kvhome(urls) as router:
            ours = await play(Target([router.url]), load)
    return {KVHOME: Figures.of(ours, load), "Sticky": Figures.of(sticky, load)}


@asynccontextmanager
async def _engines() -> AsyncIterator[list[str]]:
    with ExitStack() as stack:
        servers = {}
        for number in range(ENGINES):
            port, inner_port, *_ = (free_port() for _ in range(1 + INNER_PORTS))
            engine = server(f"vllm-overload-{number}", _command(port), VLLM_PORT=str(inner_port))
            servers[f"http://{HOST}:{port}"] = stack.enter_context(engine)
        async with asyncio.timeout(START_SECONDS):
            for url, running in servers.items():
                await running.answers(f"{url}/health")
        yield list(servers)


def _command(port: int) -> list[str]:
    """In float32, since bfloat16 is slow on a CPU with no instructions for it."""
    return [
        *(str(BIN / "vllm"), "serve", str(MODEL_DIR), f"--served-model-name={MODEL}"),
        *(f"--host={HOST}", f"--port={port}", "--dtype=float32", "--enforce-eager"),
        *("--max-model-len=4096", "--max-num-seqs=8", "--gpu-memory-utilization=0.1"),
        *(f"--kv-cache-memory-bytes={CACHE_TOKENS * TOKEN_BYTES}", "--block-size=32"),
        *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
    ]


if __name__ == "__main__":
    cyclopts.run(main)
