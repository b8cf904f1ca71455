"""Cache hits of kvhome and of its peers, live, in front of simulated engines."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from statistics import median
from typing import Literal

import cyclopts
import uvloop

from benchmarks.entrants import ENTRANTS, Entrant
from benchmarks.install import version
from benchmarks.page import machine, publish, table
from benchmarks.routers import PEER_COMMANDS
from benchmarks.scenarios import SCENARIOS, Outcome, Scenario, Trial
from harness.etcd import Member

Name = Literal["one", "three", "shared", "restart", "drain"]
Outcomes = dict[Scenario, dict[Entrant, Outcome]]

# A smaller lead than these is a tie.
HIT_RATE_MARGIN = 0.01
TIME_MARGIN = 0.1


def main(*, scenario: Sequence[Name] = (), router: Sequence[str] = (), seed: int = 0) -> None:
    """Compare the routers' hit rates. Only a whole run rewrites docs/benchmarks.md.

    Example: `python -m benchmarks.affinity --scenario drain --router kvhome --router smg`
    """
    # The peers try gRPC on each engine first, which aiohttp logs at length.
    logging.getLogger("aiohttp.server").addFilter(lambda log: "PRI/" not in str(log.exc_info))
    entrants = [each for each in ENTRANTS if each.package in router or not router]
    chosen = [SCENARIOS[name] for name in scenario or SCENARIOS]
    report = _report({each: uvloop.run(_run(each, entrants, seed)) for each in chosen}, entrants)
    print(report)
    if not (scenario or router):
        publish("affinity", report)


async def _run(
    scenario: Scenario, entrants: Sequence[Entrant], seed: int
) -> dict[Entrant, Outcome]:
    """All play at once, so that the machine's noise falls on all alike."""
    async with Member() as etcd, AsyncExitStack() as stack:
        trials = [await stack.enter_async_context(Trial(each, scenario)) for each in entrants]
        async with asyncio.TaskGroup() as tasks:
            for trial in trials:
                tasks.create_task(trial.start(etcd.endpoint))
        async with asyncio.TaskGroup() as tasks:
            plays = {trial.entrant: tasks.create_task(trial.play(seed)) for trial in trials}
    outcomes = {entrant: play.result() for entrant, play in plays.items()}
    print(f"{scenario.title}:", ", ".join(map(_hits, outcomes.values())), flush=True)
    return outcomes


def _report(outcomes: Outcomes, entrants: Sequence[Entrant]) -> str:
    def grid(cell: Callable[[Outcome], str], *more: Sequence[str]) -> str:
        rows = [
            [str(entrant), "yes" if entrant.id_header else "no"]
            + [cell(column[entrant]) for column in outcomes.values()]
            for entrant in entrants
        ]
        return table(["Router", "Ids", *(each.title for each in outcomes)], [*rows, *more])

    ideals = [median(o.ideal_hit_rate for o in column.values()) for column in outcomes.values()]
    every = [(e, outcome) for column in outcomes.values() for e, outcome in column.items()]
    errors = Counter(f"{e}: `{error}`" for e, outcome in every for error in outcome.errors)
    late_ms = max(outcome.late_seconds for _, outcome in every) * 1e3
    peers = ", ".join(f"{package} {version(package)}" for package in PEER_COMMANDS)
    return "\n\n".join(
        [
            "Hit rate, with the share found in the engine's own cache where a pool gave the rest:",
            grid(_hits, ["Ideal", "", *(f"{ideal:.1%}" for ideal in ideals)]),
            "First-token time over all turns in milliseconds, mean / p95:",
            grid(lambda o: f"{o.mean_seconds * 1e3:.0f} / {o.p95_seconds * 1e3:.0f}"),
            "Load skew, as the busiest engine's requests over the mean:",
            grid(lambda o: f"{o.skew:.2f}"),
            f"Where a peer beat kvhome, by {HIT_RATE_MARGIN * 100:.0f} point of hit rate or "
            f"{TIME_MARGIN:.0%} of a time:",
            "\n".join(_peers_wins(outcomes)) or "- Nowhere in this run.",
            "\n".join(f"- {count} failed, {error}" for error, count in errors.items())
            or "No request failed.",
            f"Live, on {machine()}, with {peers}.\n"
            f"In the worst cell, the tester sent requests {late_ms:.0f} ms late at p95.",
        ]
    )


def _hits(outcome: Outcome) -> str:
    pooled = outcome.local_hit_rate < outcome.hit_rate
    local = f" ({outcome.local_hit_rate:.1%})" if pooled else ""
    notes = [f"{len(outcome.errors)} failed" if outcome.errors else "", outcome.flaw]
    return "; ".join([f"{outcome.hit_rate:.1%}{local}", *filter(None, notes)])


def _peers_wins(outcomes: Outcomes) -> Iterator[str]:
    for scenario, column in outcomes.items():
        kvhome = {bool(e.id_header): o for e, o in column.items() if e.package == "kvhome"}
        for entrant, theirs in column.items():
            ours = kvhome.get(bool(entrant.id_header), theirs)
            leads = {
                "hit rate": theirs.hit_rate > ours.hit_rate + HIT_RATE_MARGIN,
                "own-cache hits": theirs.local_hit_rate > ours.local_hit_rate + HIT_RATE_MARGIN
                and scenario.drain,
                "errors": len(theirs.errors) < len(ours.errors),
                "mean time": theirs.mean_seconds < ours.mean_seconds * (1 - TIME_MARGIN),
                "p95": theirs.p95_seconds < ours.p95_seconds * (1 - TIME_MARGIN),
            }
            if won := [figure for figure, lead in leads.items() if lead]:
                yield f"- {scenario.title}: {entrant}, on {', '.join(won)}."


if __name__ == "__main__":
    cyclopts.run(main)
