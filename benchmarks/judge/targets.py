"""What kvhome must do on each load, and whether it does."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.judge.crowds import Arrivals, CodingAgents, Crowd
from benchmarks.judge.load import Load
from benchmarks.judge.outcome import Figures, Outcome
from benchmarks.judge.runs import GATE, RELEASED, SIZER, STICKY, Outcomes

# On any load, kvhome serves this share of the turns of the better of sticky and the release.
MIN_TURNS_SHARE = 0.95
# No kind's p95 is more than this many times what it is under both of them.
MAX_P95_RATIO = 1.1
# With room to spare, nodes needed, rounded up, is off by at most this many.
MAX_NODES_ERROR = 1
# Among too many agents, a small request's p95 is this many times lower than under sticky.
MIN_SMALL_SPEEDUP = 10
# A protected crowd's p95 is within about two cold prefills.
MAX_COLD_PREFILLS = 2.2
# In a burst, kvhome serves this share of the gate's turns.
MIN_GATE_SHARE = 0.8


class Check(NamedTuple):
    target: str
    measure: str
    met: bool
    evidence: str


def checks(load: Load, ours: Outcome, others: Outcomes) -> list[Check]:
    found = [*_no_harm(load, ours, others), *_protection(load, ours)]
    if load.target == "room to spare":
        found += _room_to_spare(ours, others)
    elif load.target == "small requests":
        found += _small_requests(load, ours, others)
    elif load.target == "burst":
        found += _burst(ours, others)
    return found


def seconds(value: float) -> str:
    if value == math.inf:
        return "endless"
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}" if value >= 1 else f"{value:.2f}"


def _no_harm(load: Load, ours: Outcome, others: Outcomes) -> Iterator[Check]:
    rivals = others[STICKY.name], others[RELEASED.name]
    best_turns = max(each.turns for each in rivals)
    yield _share("Any load", "turns", ours.turns, best_turns, MIN_TURNS_SHARE)
    for crowd in load.crowds:
        if crowd.standing == "yields":
            continue
        for kind, figures in _kinds(crowd, ours).items():
            theirs = [each.kinds[kind].p95_seconds for each in rivals if kind in each.kinds]
            limit = MAX_P95_RATIO * max(theirs, default=math.inf)
            yield _p95_within("Any load", kind, figures, limit)


def _protection(load: Load, ours: Outcome) -> Iterator[Check]:
    for crowd in load.crowds:
        if crowd.standing != "protected":
            continue
        for kind, figures in _kinds(crowd, ours).items():
            met = figures.p95_prefills <= MAX_COLD_PREFILLS
            evidence = f"{seconds(figures.p95_prefills)} cold prefills"
            yield Check("Below its share, or beside batch", f"{kind} p95", met, evidence)


def _room_to_spare(ours: Outcome, others: Outcomes) -> Iterator[Check]:
    waited = sum(figures.waited_for_room for figures in ours.kinds.values())
    yield Check("Room to spare", "waits for room", not waited, f"{waited:.0f}")
    said, truth = ours.nodes_needed, others[SIZER.name].nodes_needed
    assert said is not None and truth is not None
    met = abs(math.ceil(said) - truth) <= MAX_NODES_ERROR
    yield Check("Room to spare", "nodes needed", met, f"{said:.1f}, truly {truth:.0f}")


def _small_requests(load: Load, ours: Outcome, others: Outcomes) -> Iterator[Check]:
    target, sticky = "Chats and questions", others[STICKY.name]
    for crowd in load.crowds:
        if isinstance(crowd, Arrivals):
            limit = sticky.kinds[crowd.label].p95_seconds / MIN_SMALL_SPEEDUP
            yield _p95_within(target, crowd.label, ours.kinds[crowd.label], limit)
        elif isinstance(crowd, CodingAgents):
            turns, *theirs = (
                sum(figures.turns for figures in _kinds(crowd, each).values())
                for each in (ours, sticky, others[RELEASED.name])
            )
            yield _share(target, "agents' turns", turns, max(theirs), MIN_TURNS_SHARE)


def _burst(ours: Outcome, others: Outcomes) -> Iterator[Check]:
    target, gate = "Twice the agents at once", others[GATE.name]
    early_turns = ours.first_half_turns, gate.first_half_turns
    yield _share(target, "turns in the first half", *early_turns, MIN_GATE_SHARE)
    yield _share(target, "turns", ours.turns, gate.turns, MIN_GATE_SHARE)


def _kinds(crowd: Crowd, outcome: Outcome) -> dict[str, Figures]:
    kinds = crowd.kind(True, None), crowd.kind(False, None)
    return {kind: outcome.kinds[kind] for kind in kinds if kind in outcome.kinds}


def _share(target: str, measure: str, turns: float, their_turns: float, least: float) -> Check:
    evidence = f"{turns / max(1, their_turns):.0%} of {their_turns:,.0f}"
    return Check(target, measure, turns >= least * their_turns, evidence)


def _p95_within(target: str, kind: str, figures: Figures, limit_seconds: float) -> Check:
    evidence = f"{seconds(figures.p95_seconds)}, limit {seconds(limit_seconds)}"
    return Check(target, f"{kind} p95", figures.p95_seconds <= limit_seconds, evidence)
