"""kvhome with no ids, beside vllm-router's program scheduling at its best, on several loads."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Annotated, Literal, get_args

import cyclopts
import uvloop

from benchmarks.entrants import SESSION_ID
from benchmarks.install import installed, version
from benchmarks.overload import programs
from benchmarks.overload.agents import MODEL, Kind, Load, Target, Turn, play
from benchmarks.overload.figures import KVHOME, Figures, p95_wait_seconds, shown
from benchmarks.page import machine, publish, table
from benchmarks.routers import HOST, START_SECONDS, Kvhome
from harness.processes import KVHOME as KVHOME_COMMAND
from harness.processes import Process, free_port
from kvhome_loadtest.report.figures import ratio
from kvhome_workers.simulated.settings import EngineSettings

Name = Literal["agents", "mixed", "roomy"]
NAMES: tuple[Name, ...] = get_args(Name)
ENGINES = 2
# Each cache holds about a dozen agents. The engines are slow, so that the machine keeps up.
SETTINGS = EngineSettings(cache_tokens=57_600, prefill_tokens_per_second=5_000)
FULL = Load(agents=50, seconds=60)
LOADS: dict[Name, tuple[str, Load]] = {
    "agents": ("Agents alone", FULL),
    "mixed": (
        "With chats and questions",
        replace(FULL, chats_per_second=0.5, questions_per_second=1),
    ),
    "roomy": ("Room to spare", replace(FULL, agents=12)),
}
STICKY = "Sticky"
HEADER = (
    *("Load", "Router", "Agents' turns a second", "Their hit rate", "kvhome's turns"),
    *("p95 wait: agents", "Chats", "Questions", "Longest wait", "Failed turns"),
)


def main(
    *,
    load: Annotated[tuple[Name, ...], cyclopts.Parameter(consume_multiple=True)] = NAMES,
    seconds: float = FULL.seconds,
    seed: int = 0,
) -> None:
    """Play each load on each router. A run with no flags rewrites docs/benchmarks.md.

    Example: `python -m benchmarks.overload_programs --load mixed --seconds 120`

    Parameters
    ----------
    seconds
        How long turns are counted, after the warm-up.
    """
    installed(programs.PACKAGE)
    rows = []
    for name in load:
        title, played = LOADS[name]
        played = replace(played, seconds=seconds, seed=seed)
        print(f"Playing: {title}", file=sys.stderr)
        fill = played.working_set_tokens / (ENGINES * SETTINGS.cache_tokens)
        runs = uvloop.run(_measure(played))
        rows += [[f"{title}, {fill:.1f} times the caches", *row] for row in compare(runs, played)]
    text = (
        f"{table(HEADER, rows)}\n\nEach load is counted for {seconds:g} s after "
        f"{FULL.warmup_seconds:g} s of warm-up. Live, with vllm-router "
        f"{version(programs.PACKAGE)}, on {ENGINES} simulated engines and {machine()}."
    )
    print(text)
    if (load, seconds, seed) == (NAMES, FULL.seconds, 0):
        publish("overload-programs", text)


def compare(runs: dict[str, list[Turn]], load: Load) -> list[list[str]]:
    """A row for each router. `runs` has the turns of all kinds that each one was sent."""
    agents = {name: Figures.of(_only("agent", turns), load) for name, turns in runs.items()}
    rows = []
    for name, turns in runs.items():
        lead = ratio(agents[KVHOME].turns_per_second, agents[name].turns_per_second)
        waits = [p95_wait_seconds(_only(kind, turns), load) for kind in get_args(Kind)]
        whole = Figures.of(turns, load)
        rows.append(
            [
                name,
                f"{agents[name].turns_per_second:.2f}",
                shown("{:.0%}", agents[name].hit_rate),
                shown("{:.2f} times", None if name == KVHOME else lead),
                *(shown("{:.2f} s", wait) for wait in waits),
                f"{whole.longest_wait_seconds:.1f} s",
                f"{whole.failed_turns:,}",
            ]
        )
    return rows


def _only(kind: Kind, turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if turn.kind == kind]


async def _measure(load: Load) -> dict[str, list[Turn]]:
    """The routers run side by side, each on engines of its own, and so share any noise."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        kvhome = await enter(Kvhome(await enter(_engines())))
        targets = {KVHOME: Target([kvhome.url]), STICKY: Target(await enter(_engines()))}
        for setup in programs.SETUPS:
            peer = await enter(programs.router(await enter(_engines()), SETTINGS, setup.tuning))
            targets[setup.title] = Target([peer.url], SESSION_ID, None, setup.kinds_with_ids)
        runs = await asyncio.gather(*(play(target, load) for target in targets.values()))
    return dict(zip(targets, runs, strict=True))


@asynccontextmanager
async def _engines() -> AsyncIterator[list[str]]:
    """Their URLs. They have a process of their own, so that the load cannot slow their clocks."""
    ports = [free_port() for _ in range(ENGINES)]
    command = [
        *(*KVHOME_COMMAND, "sim-engine", f"--model={MODEL}"),
        f"--cache-tokens={SETTINGS.cache_tokens}",
        f"--prefill-tokens-per-second={SETTINGS.prefill_tokens_per_second}",
    ]
    async with AsyncExitStack() as stack:
        processes = [stack.enter_context(Process(*command, f"--listen={HOST}:{p}")) for p in ports]
        for process, port in zip(processes, ports, strict=True):
            await process.listening(port, START_SECONDS)
        yield [f"http://{HOST}:{port}" for port in ports]


if __name__ == "__main__":
    cyclopts.run(main)
