"""Overload on real vLLM on the CPU, with agent-sized prompts, on a dense model and two hybrids."""

import sys
from dataclasses import replace
from typing import Annotated, Literal, get_args

import cyclopts
import uvloop

from benchmarks.overload.agents import MODEL, Load, Target, play
from benchmarks.overload.figures import HEADER, KVHOME, Figures, rows
from benchmarks.page import machine, publish, table
from benchmarks.routers import Kvhome
from harness.engines.install import is_installed
from harness.engines.tiny import MODELS, cache_labels, tiny_engine

Name = Literal["dense", "linear", "window"]
NAMES: tuple[Name, ...] = get_args(Name)
# How often each model's layers are repeated, so that a cold prompt takes a core some seconds.
REPEATS = {"dense": 2, "linear": 1, "window": 1}
# The dense model's cache holds five sessions. A hybrid states less for the same room.
ROOM_TOKENS = 110_000
# The sessions' prompts come to this many times the size that the engine states.
FILL = 2
ONE_AGENT = Load(agents=1, prompt_tokens=20_000, warmup_seconds=15, seconds=25)


def main(
    *,
    model: Annotated[tuple[Name, ...], cyclopts.Parameter(consume_multiple=True)] = NAMES,
    seconds: float = ONE_AGENT.seconds,
    seed: int = 0,
) -> None:
    """Overload sticky routing, then kvhome. A run with no flags rewrites docs/benchmarks.md.

    Example: `python -m benchmarks.overload_vllm --model linear --seconds 120`

    Parameters
    ----------
    seconds
        How long turns are counted, after the warm-up.
    """
    if not is_installed():
        sys.exit("The engines are not installed: run `make bench-engines`.")
    load = replace(ONE_AGENT, seconds=seconds, seed=seed)
    cells = [row for name in model for row in uvloop.run(_measure(name, load))]
    text = (
        f"{table(('Model', *HEADER), cells)}\n\nEach run is counted for {seconds:g} s after "
        f"{load.warmup_seconds:g} s of warm-up. Live, on one vLLM engine and {machine()}."
    )
    print(text)
    if (model, load) == (NAMES, ONE_AGENT):
        publish("overload-vllm", text)


async def _measure(name: Name, one_agent: Load) -> list[list[str]]:
    """One engine is every session's home, so sticky routing is no router at all.

    Each run has words of its own, so the second gains nothing from the first.
    """
    print(f"Overloading the {name} model", file=sys.stderr)
    engine = tiny_engine(MODELS[name], ROOM_TOKENS, repeats=REPEATS[name], served_name=MODEL)
    async with engine as url:
        stated_tokens = int((await cache_labels(url))["kv_cache_size_tokens"])
        agents = round(FILL * stated_tokens / one_agent.working_set_tokens)
        load = replace(one_agent, agents=agents)
        sticky = await play(Target([url]), load)
        async with Kvhome([url]) as router:
            ours = await play(Target([router.url]), load)
    title = (
        f"{name}, {agents} agents, {load.working_set_tokens / stated_tokens:.1f} times the cache"
    )
    runs = {KVHOME: Figures.of(ours, load), "Sticky": Figures.of(sticky, load)}
    return [[title, *row] for row in rows(runs)]


if __name__ == "__main__":
    cyclopts.run(main)
