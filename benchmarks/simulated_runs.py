"""Runs of the fleet simulation on the public traces, averaged over seeds."""

import hashlib
import sys
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import msgspec

from kvhome_loadtest.report.figures import Percentiles
from kvhome_loadtest.report.result import Result
from kvhome_loadtest.report.summary import summarize
from kvhome_loadtest.simulation.run import Simulation
from kvhome_loadtest.simulation.scenario import Scenario
from kvhome_loadtest.traces.files import read_trace
from kvhome_loadtest.workloads.agent import Agents
from kvhome_loadtest.workloads.session import Session, Shape, endless

SEEDS = (1, 2, 3)
WARMUP_SECONDS = 1800
AGENT_SHAPE = Shape(max_pause_seconds=300, max_tokens=262_144, subagents=False)
MOONCAKE_WARMUP_SECONDS = 120
MOONCAKE_REQUESTS_PER_NODE_SECOND = 0.83
# A turn whose first token comes within this time is prompt.
PROMPT_SECONDS = 5


class Outcome(msgspec.Struct):
    p50: float
    p95: float
    p99: float
    floor_p95: float
    requests_per_second: float
    hit_rate: float
    ideal_hit_rate: float
    home_token_share: float
    cpu_seconds: float
    prompt_per_second: float
    longest_seconds: float
    refusals: float
    gap_p99: float
    split_share: float


class Load(NamedTuple):
    chat: bool
    generated: bool
    warmup_seconds: float
    seed: int


class Runs:
    def __init__(self, claude_code: Path, mooncake: Path, cache: Path | None) -> None:
        self._claude_code, self._mooncake, self._cache = claude_code, mooncake, cache
        self._known: dict[str, Outcome] = {}

    def mean(
        self,
        fleet: Scenario,
        rule: str,
        *,
        chat: bool = False,
        generated: bool = False,
        warmup_seconds: float = WARMUP_SECONDS,
        seeds: tuple[int, ...] = SEEDS,
    ) -> Outcome:
        """On the Claude Code trace, with `chat` on Mooncake's, or on `generated` agents."""
        loads = (Load(chat, generated, warmup_seconds, seed) for seed in seeds)
        outcomes = [msgspec.structs.astuple(self._one(fleet, rule, load)) for load in loads]
        return Outcome(*map(fmean, zip(*outcomes, strict=True)))

    def results(self, fleet: Scenario, rule: str, seed: int) -> list[Result]:
        return Simulation(fleet, rule, seed).play(endless(self._agents, seed), WARMUP_SECONDS)

    def _one(self, fleet: Scenario, rule: str, load: Load) -> Outcome:
        key = hashlib.sha256(repr((fleet, rule, load)).encode()).hexdigest()[:16]
        name = f"{rule.partition(':')[0]}-{key}.json"
        if name not in self._known:
            if self._cache and (self._cache / name).exists():
                outcome = msgspec.json.decode((self._cache / name).read_bytes(), type=Outcome)
            else:
                outcome = self._measure(fleet, rule, load)
                print(fleet.sessions_per_node, rule, load.seed, outcome, file=sys.stderr)
                if self._cache:
                    (self._cache / name).write_bytes(msgspec.json.encode(outcome))
            self._known[name] = outcome
        return self._known[name]

    def _measure(self, fleet: Scenario, rule: str, load: Load) -> Outcome:
        chat, generated, warmup_seconds, seed = load
        sessions = AGENT_SHAPE.apply(Agents(seed)) if generated else endless(self._agents, seed)
        if chat:
            seconds = len(self._chats) / (MOONCAKE_REQUESTS_PER_NODE_SECOND * fleet.nodes)
            recorded_seconds = self._chats[-1].start_seconds
            assert recorded_seconds, f"{self._mooncake} is not a timed trace"
            sessions = Shape(speed=recorded_seconds / seconds).apply(self._chats)
            warmup_seconds = MOONCAKE_WARMUP_SECONDS
            fleet = replace(fleet, duration=seconds - warmup_seconds)
        began, simulation = time.process_time(), Simulation(fleet, rule, seed)
        results = simulation.play(sessions, warmup_seconds)
        run = summarize(results, warmup_seconds=warmup_seconds).measured
        measured = [result for result in results if result.sent_seconds >= warmup_seconds]
        waits = [each.first_token_seconds for each in measured if each.first_token_seconds]
        times, floor = (
            run.first_token_seconds,
            Percentiles.of(map(simulation.floor_seconds, measured)),
        )
        assert times and floor and run.ideal_hit_rate and run.token_gap_seconds
        return Outcome(
            *(times.p50, times.p95, times.p99, floor.p95),
            len(waits) / fleet.duration,
            run.hit_rate or 0.0,
            run.ideal_hit_rate,
            run.home_token_share or 0.0,
            time.process_time() - began,
            sum(seconds <= PROMPT_SECONDS for seconds in waits) / fleet.duration,
            max(waits),
            simulation.refusals,
            run.token_gap_seconds.p99,
            fmean(each.split for each in measured),
        )

    @cached_property
    def _agents(self) -> list[Session]:
        return list(AGENT_SHAPE.apply(read_trace(self._claude_code)))

    @cached_property
    def _chats(self) -> list[Session]:
        return list(read_trace(self._mooncake))
