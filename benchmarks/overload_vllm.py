"""Overload on two real vLLM engines on the CPU, with small caches and no pool."""

from dataclasses import dataclass

import cyclopts
import uvloop

from benchmarks.live_vllm import DESCRIPTION, ENGINES, engines
from benchmarks.overload.agents import Load, Target, play
from benchmarks.overload.figures import KVHOME, Figures, report
from benchmarks.page import publish
from benchmarks.routers import Kvhome

# Each cache holds about six sessions, and takes a CPU well under a minute to fill.
CACHE_TOKENS = 8_192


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
    load = load or SmallLoad()
    text = report(uvloop.run(_measure(load)), load, DESCRIPTION, ENGINES * CACHE_TOKENS)
    print(text)
    if load == SmallLoad():
        publish("overload-vllm", text)


async def _measure(load: Load) -> dict[str, Figures]:
    """Each run has words of its own, so the second gains nothing from the first."""
    async with engines(CACHE_TOKENS) as urls:
        sticky = await play(Target(urls), load)
        async with Kvhome(urls) as router:
            ours = await play(Target([router.url]), load)
    return {KVHOME: Figures.of(ours, load), "Sticky": Figures.of(sticky, load)}


if __name__ == "__main__":
    cyclopts.run(main)
