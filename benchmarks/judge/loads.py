"""The judge's loads, by name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.judge.crowds import Chats, CodingAgents, Jobs, Questions, RecordedAgents
from benchmarks.judge.load import Load
from kvhome_loadtest.simulation.scenario import Scenario

# A usual agent's prompt takes about 8 s to compute from nothing.
FLEET = Scenario(nodes=4, cache_tokens=600_000, prefill_tokens_per_second=5_000, duration=800.0)
# The prompts of so many agents fill that fleet's caches once.
FIT = 64
# The incidents and the late crowds begin when the warm-up ends.
LATE_SECONDS = Load.warmup_seconds

LINEAR: dict[str, Any] = {"cache_kind": "linear", "block_size": 2096}
WINDOW: dict[str, Any] = {"cache_kind": "window"}
ADAPTERS = tuple(f"lora-{number}" for number in range(20))
POOL_OUTAGE = "pool-down@300", "pool-up@500"
SMALL_REQUESTS = Chats(0.1), Questions(0.2)


def _agents(fills: float, **fleet: Any) -> Load:
    """Agents alone, whose prompts would fill the usual fleet's caches so many times."""
    return Load(replace(FLEET, **fleet), (CodingAgents(round(FIT * fills)),))


def _sized(load: Load) -> Load:
    return replace(load, sized=True)


def _spare(load: Load) -> Load:
    """A light load is run for longer, to have as many turns as the others."""
    fleet = replace(load.fleet, duration=2000.0)
    return replace(load, fleet=fleet, target="room to spare", sized=True)


def _host_tier(*, stated: bool) -> Load:
    """The agents fill the engines' own caches three times, and little of the hosts' memory."""
    load = _agents(1.5, cache_tokens=300_000, host_cache_tokens=6_000_000, state_host_cache=stated)
    return replace(load, target="room to spare", sized=True)


def _short(**fleet: Any) -> Load:
    """Prompts of a few thousand tokens, of which a block or a checkpoint is a large part."""
    crowds = CodingAgents(24, context_tokens=30_000, max_pause_seconds=15), *SMALL_REQUESTS
    roomy = replace(
        FLEET, nodes=2, cache_tokens=4_000_000, prefill_tokens_per_second=10_000, **fleet
    )
    return Load(replace(roomy, duration=500.0), crowds, target="room to spare", sized=True)


def _mixed(**fleet: Any) -> Load:
    crowds = CodingAgents(2 * FIT), *SMALL_REQUESTS
    return Load(replace(FLEET, **fleet), crowds, target="small requests")


def _spoiled(template: Any, count: int) -> Load:
    """Plain agents beside some whose prefixes the engine's template spoils, with room for all."""
    crowds = (
        CodingAgents(20, name="plain"),
        CodingAgents(count, name="spoiled", template=template),
    )
    return _spare(Load(replace(FLEET, cache_tokens=2_000_000), crowds))


def _batch(**fleet: Any) -> Load:
    people = CodingAgents(FIT // 2, name="interactive", weight=1, standing="protected")
    flood = Jobs(80, name="batch", weight=1, batch=True, standing="yields")
    flood = replace(flood, start_seconds=LATE_SECONDS, ramp_seconds=0)
    return Load(replace(FLEET, **fleet), (people, flood))


def _weights(**fleet: Any) -> Load:
    """Two tenants each want the whole fleet, and a third comes for less than its fifth."""
    heavy = CodingAgents(FIT, name="heavy", weight=3)
    light = CodingAgents(FIT, name="light", weight=1, standing="yields")
    small = CodingAgents(FIT // 8, name="small", weight=1, standing="protected")
    crowds = heavy, light, replace(small, start_seconds=LATE_SECONDS)
    return Load(replace(FLEET, **fleet), crowds)


def _late_tenant() -> Load:
    """The first tenant's agents never end, and are never idle for long."""
    early = CodingAgents(40, endless=True, max_pause_seconds=8)
    early = replace(early, name="light", weight=1, standing="yields")
    late = CodingAgents(12, name="heavy", weight=100, standing="protected")
    late = replace(late, start_seconds=LATE_SECONDS)
    return Load(replace(FLEET, nodes=2, duration=500.0), (early, late))


def _busy(count: int, **fleet: Any) -> Load:
    """The caches have room for all, so what counts is which turns wait behind cold prompts."""
    roomy = replace(FLEET, cache_tokens=16_000_000, prefill_tokens_per_second=10_000, **fleet)
    return Load(roomy, (CodingAgents(count, context_tokens=200_000),), warmup_seconds=700.0)


def _burst(ramp_seconds: float) -> Load:
    crowd = CodingAgents(2 * FIT, ramp_seconds=ramp_seconds)
    return Load(replace(FLEET, duration=600.0), (crowd,), warmup_seconds=0, target="burst")


LOADS = {
    "agents-spare": _spare(_agents(0.4)),
    "agents-2x": _sized(_agents(2)),
    "agents-3x": _agents(3),
    "agents-2x-fast": _agents(2, prefill_tokens_per_second=15_000, duration=600.0),
    "agents-2x-unstated": _agents(2, stated_cache=0.0),
    "mixed": _mixed(),
    "mixed-interleaved": _mixed(scheduling="interleaved"),
    "adapters-spare": _spare(_agents(0.4, adapters=ADAPTERS)),
    "adapters-2x": _sized(_agents(1, nodes=2, adapters=ADAPTERS)),
    "tenants-weights": _weights(),
    "tenants-late": _late_tenant(),
    "batch": _batch(),
    "burst": _burst(0),
    "burst-in-10s": _burst(10),
    "busy": _busy(80),
    "busy-pool": _busy(100, pool=True),
    "linear-spare": _spare(_agents(0.4, cache_tokens=2_000_000, **LINEAR)),
    "linear-short": _short(**LINEAR),
    "linear-2x": _sized(_agents(2, **LINEAR)),
    "window-spare": _spare(_agents(0.4, cache_tokens=2_000_000, **WINDOW)),
    "window-short": _short(**WINDOW),
    "window-2x": _sized(_agents(2, **WINDOW)),
    "host-stated": _host_tier(stated=True),
    "host-unstated": _host_tier(stated=False),
    "template-system": _spoiled("system-first", 6),
    "template-reasoning": _spoiled("drop-reasoning", 12),
    "unequal-nodes": _agents(1.5, slow_nodes=1, small_nodes=2),
    "pool": _agents(2, pool=True, load_tokens_per_second=40_000, duration=600.0),
    "pool-dies": _agents(2, pool=True, incident=(f"pool-down@{LATE_SECONDS}",), duration=600.0),
    "pool-returns": _busy(100, pool=True, incident=POOL_OUTAGE),
    "pool-returns-uncounted": _busy(100, pool=True, incident=POOL_OUTAGE, report_cached=False),
    "many-nodes": _agents(1.5, nodes=16, duration=500.0),
    "replicas-mixed": _mixed(replicas=3, duration=600.0),
    "replicas-tenants": _weights(replicas=3, duration=600.0),
    "node-dies": _agents(1, incident=(f"kill:1@{LATE_SECONDS}",)),
    "node-joins": _busy(80, nodes=3, incident=("add:1@700",)),
    "split": _agents(1, handoff="nixl", prefill_nodes=1),
    "split-busy": _busy(60, handoff="nixl", prefill_nodes=1),
}


def all_loads(trace: Path | None) -> dict[str, Load]:
    """A Claude Code trace adds one, at about twice the caches of a fleet of its full size."""
    if trace is None:
        return LOADS
    fleet = Scenario(nodes=4, cache_tokens=2_000_000, duration=1200.0)
    crowd = RecordedAgents(140, trace=trace, ramp_seconds=300)
    return LOADS | {"trace": Load(fleet, (crowd,), warmup_seconds=600)}
