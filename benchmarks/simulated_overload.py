"""The simulated tables of a fleet whose sessions outgrow its caches."""

from dataclasses import replace
from typing import Any

from benchmarks.page import table
from benchmarks.simulated_runs import PROMPT_SECONDS, WARMUP_SECONDS, Outcome, Runs
from kvhome_loadtest.simulation.run import KVHOME
from kvhome_loadtest.simulation.scenario import Scenario

# The first is about as many sessions as a cache can keep warm.
LOADS = (22, 27, 35, 45, 60)
CELLS = "Each cell is turns a second / longest wait in seconds / refusals."


def fleet(sessions: int, **settings: Any) -> Scenario:
    tight = Scenario(nodes=4, cache_tokens=2_000_000, scheduling="interleaved", duration=3600.0)
    return replace(tight, sessions_per_node=sessions, **settings)


TROUBLES = {
    "35, three replicas": fleet(35, replicas=3),
    "22, one node of four dies": fleet(22, incident=(f"kill:1@{WARMUP_SECONDS}",)),
    "35, the pool dies": fleet(35, pool=True, incident=(f"pool-down@{WARMUP_SECONDS}",)),
    "35, engines state no size": fleet(35, stated_cache=0.0),
    "35, engines state four times their size": fleet(35, stated_cache=4.0),
    "60, with a pool": fleet(60, pool=True),
}


def overload(runs: Runs) -> str:
    rows = []
    for kind in ("interleaved", "fcfs"):
        full = runs.mean(fleet(LOADS[0], scheduling=kind), KVHOME)
        for sessions in LOADS:
            scenario = fleet(sessions, scheduling=kind)
            sticky, ours = runs.mean(scenario, "sticky"), runs.mean(scenario, KVHOME)
            ratios = _times(ours, sticky), f"{_ratio(ours, full):.0%}"
            rows.append([f"{sessions}, {kind}", _cell(sticky), _cell(ours), *ratios])
    header = ["Sessions a node", "Sticky", "kvhome", "Against sticky", f"Of its own at {LOADS[0]}"]
    return f"{table(header, rows)}\n\n{CELLS}"


def overload_troubles(runs: Runs) -> str:
    rows = []
    for name, scenario in TROUBLES.items():
        # Sticky routing has no replicas, and does not read a cache's size.
        sticky = runs.mean(replace(scenario, replicas=1, stated_cache=1.0), "sticky")
        ours = runs.mean(scenario, KVHOME)
        prompt = f"{sticky.prompt_per_second:.2f}, {ours.prompt_per_second:.2f}"
        rows.append([name, _cell(sticky), _cell(ours), _times(ours, sticky), prompt])
    header = ["Sessions a node", "Sticky", "kvhome", "Against sticky"]
    return table([*header, f"Turns a second begun within {PROMPT_SECONDS} s"], rows)


OVERLOAD_SECTIONS = overload, overload_troubles


def _cell(outcome: Outcome) -> str:
    turns, longest = outcome.requests_per_second, outcome.longest_seconds
    return f"{turns:.2f} / {longest:,.0f} / {outcome.refusals:,.0f}"


def _ratio(one: Outcome, other: Outcome) -> float:
    return one.requests_per_second / other.requests_per_second


def _times(one: Outcome, other: Outcome) -> str:
    return f"{_ratio(one, other):.2f} times"
