"""Plays one load under one rule, and measures each kind of request."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from benchmarks.judge.load import Load
from benchmarks.judge.outcome import Figures, Outcome
from kvhome_loadtest.report.result import Result
from kvhome_loadtest.simulation.machine import ClientTurn
from kvhome_loadtest.simulation.replicas import Replicas
from kvhome_loadtest.simulation.run import Simulation
from kvhome_workers.simulated.costs import prefill_seconds

# The router's count of nodes needed is read this often.
SAMPLE_SECONDS = 30
# A fleet is large enough if sticky routing on it serves this share of an ample fleet's turns.
ENOUGH_SHARE = 0.9
AMPLE_NODES = 16
# A cold prefill is that of the load's prompt at this quantile, or the request's own if longer.
COLD_QUANTILE = 0.9


class Sample(NamedTuple):
    """One request that was waiting, or being answered, at some time after the warm-up."""

    wait_seconds: float
    refused: bool
    waited_for_room: bool
    # This is infinite unless its whole reply came.
    served_at: float
    prompt_tokens: int
    cached_tokens: int
    cold_seconds: float


def play(load: Load, rule: str, seed: int) -> Outcome:
    if rule == "sticky" and load.fleet.prefill_nodes:
        rule = "sticky+uncached"  # which splits only cold turns
    simulation = Simulation(load.fleet, rule, seed)
    clock, router, needed = simulation.clock, simulation.router, list[float]()
    if isinstance(router, Replicas):

        def read_nodes_needed() -> None:
            if clock.now > load.warmup_seconds:
                needed.append(router.nodes_needed())

        clock.every(SAMPLE_SECONDS, read_nodes_needed)
    seats = [seat for crowd in load.crowds for seat in crowd.seats(seed, load.fleet.adapters)]
    outcome = measure(load, simulation.play_and_stop(seats, load.warmup_seconds))
    outcome.nodes_needed = median(needed) if needed else None
    return outcome


def size_fleet(load: Load, seed: int) -> Outcome:
    """The truth about nodes needed, found by trying fleets of other sizes."""

    def on(nodes: int) -> Outcome:
        return play(replace(load, fleet=replace(load.fleet, nodes=nodes)), "sticky", seed)

    ample, counts = on(AMPLE_NODES), range(1, AMPLE_NODES)
    enough_turns = ENOUGH_SHARE * ample.turns
    ample.nodes_needed = 1 + bisect_left(counts, True, key=lambda n: on(n).turns >= enough_turns)
    return ample


def measure(load: Load, sent: Iterable[tuple[ClientTurn, Result]]) -> Outcome:
    crowds = {crowd.label: crowd for crowd in load.crowds}
    ends_at, engine = load.warmup_seconds + load.fleet.duration, load.fleet.engine()
    samples = defaultdict(list)
    for turn, result in sent:
        has_ended = bool(result.error) or result.first_token_seconds is not None
        ended_at = result.sent_seconds + result.total_seconds if has_ended else ends_at
        if ended_at < load.warmup_seconds:
            continue
        first_token_at = turn.job.first_token_at if turn.job else math.inf
        crowd = crowds[result.session.partition("/")[0]]
        sample = Sample(
            wait_seconds=min(first_token_at, ended_at) - result.sent_seconds,
            refused=turn.refusals > 0 or (has_ended and first_token_at == math.inf),
            waited_for_room=turn.waited_for_room or turn.is_held,
            served_at=ended_at if has_ended and not result.error else math.inf,
            prompt_tokens=turn.prompt.tokens,
            cached_tokens=result.cached_tokens or 0,
            cold_seconds=prefill_seconds(engine, 0, turn.prompt.tokens),
        )
        samples[crowd.kind(result.first, result.event)].append(sample)
    everything = [sample for kind in samples.values() for sample in kind]
    cold_seconds = _quantile([sample.cold_seconds for sample in everything], COLD_QUANTILE)
    halfway = ends_at - load.fleet.duration / 2
    return Outcome(
        {kind: _figures(samples[kind], cold_seconds) for kind in sorted(samples)},
        turns=sum(sample.served_at <= ends_at for sample in everything),
        first_half_turns=sum(sample.served_at <= halfway for sample in everything),
    )


def _figures(samples: Sequence[Sample], cold_seconds: float) -> Figures:
    served = [sample for sample in samples if sample.served_at < math.inf]
    prompt_tokens = sum(sample.prompt_tokens for sample in served)
    waits = [math.inf if sample.refused else sample.wait_seconds for sample in samples]
    prefills = [
        seconds / max(cold_seconds, sample.cold_seconds)
        for seconds, sample in zip(waits, samples, strict=True)
    ]
    return Figures(
        turns=len(served),
        hit_rate=sum(sample.cached_tokens for sample in served) / max(1, prompt_tokens),
        p50_seconds=_quantile(waits, 0.5),
        p95_seconds=_quantile(waits, 0.95),
        p95_prefills=_quantile(prefills, 0.95),
        longest_seconds=max(sample.wait_seconds for sample in samples),
        refused=sum(sample.refused for sample in samples),
        waited_for_room=sum(sample.waited_for_room for sample in samples),
    )


def _quantile(values: Sequence[float], share: float) -> float:
    """By nearest rank, which needs no arithmetic on endless waits."""
    return sorted(values)[math.ceil(share * len(values)) - 1]
