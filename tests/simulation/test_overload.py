"""Fleets whose sessions outgrow their caches, on the virtual clock."""

from dataclasses import replace
from functools import cache

import pytest

from kvhome_loadtest.simulation.run import Simulation
from kvhome_loadtest.simulation.scenario import Scenario
from kvhome_loadtest.workloads.agent import Agents
from kvhome_loadtest.workloads.session import Shape

WARMUP_SECONDS = 200
OVERLOADED = Scenario(
    nodes=2, sessions_per_node=20, duration=400, cache_tokens=300_000, scheduling="interleaved"
)
SCENARIOS = {
    "as it is": {},
    "first come, first served": {"scheduling": "fcfs"},
    "three replicas": {"replicas": 3},
    "no stated size": {"stated_cache": 0},
    "a size stated too large": {"stated_cache": 4},
    "a size stated too small": {"stated_cache": 0.1},
    "no counts of cached tokens": {"report_cached": False},
    "a pool that dies": {"pool": True, "incident": ("pool-down@150",)},
    "a pool that is too small": {"pool": True, "pool_tokens": 300_000},
}


@cache
def turns(scenario, rule="kvhome"):
    sessions = Shape(max_pause_seconds=5).apply(Agents(turns=30, context_tokens=100_000))
    results = Simulation(scenario, rule).play(sessions, WARMUP_SECONDS)
    assert not any(each.error for each in results)
    return sum(each.sent_seconds > WARMUP_SECONDS for each in results)


@pytest.mark.parametrize("change", SCENARIOS.values(), ids=SCENARIOS)
def test_the_fleet_does_twice_the_turns_of_sticky_routing(change):
    scenario = replace(OVERLOADED, **change)
    assert turns(scenario) > 2 * turns(scenario, "sticky")


@pytest.mark.parametrize("counts", [True, False])
def test_engines_with_more_cache_than_they_state_lose_nothing(counts):
    roomy = replace(OVERLOADED, sessions_per_node=8, cache_tokens=2_000_000)
    assert turns(replace(roomy, stated_cache=0.1, report_cached=counts)) > 0.95 * turns(
        roomy, "sticky"
    )
