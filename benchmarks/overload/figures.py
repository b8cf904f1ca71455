"""What each router made of the same overload, as a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Self

from benchmarks.overload.agents import Load, Turn
from benchmarks.page import machine, table
from kvhome_loadtest.report.figures import ratio

KVHOME = "kvhome"
HEADER = (
    *("Router", "Turns a second", "Hit rate", "Median turn", "Longest wait", "Refusals"),
    *("Failed turns", "kvhome's turns", "kvhome's longest wait"),
)


@dataclass(frozen=True)
class Figures:
    # These three are of the turns that ended after the warm-up.
    turns_per_second: float
    hit_rate: float | None
    median_turn_seconds: float | None
    # These three are of the whole run, with the turns that still waited at its end.
    longest_wait_seconds: float
    refusals: int
    failed_turns: int

    @classmethod
    def of(cls, turns: Sequence[Turn], load: Load) -> Self:
        end_seconds = load.warmup_seconds + load.seconds
        counted = [turn for turn in turns if (turn.ended_seconds or 0) > load.warmup_seconds]
        times = [(turn.ended_seconds or 0) - turn.first_try_seconds for turn in counted]
        waits = [(t.first_token_seconds or end_seconds) - t.first_try_seconds for t in turns]
        cached_tokens = sum(turn.cached_tokens for turn in counted)
        return cls(
            turns_per_second=len(counted) / load.seconds,
            hit_rate=ratio(cached_tokens, sum(turn.prompt_tokens for turn in counted)),
            median_turn_seconds=median(times) if times else None,
            longest_wait_seconds=max(waits),
            refusals=sum(turn.refusals for turn in turns),
            failed_turns=sum(turn.failed for turn in turns),
        )


def p95_wait_seconds(turns: Sequence[Turn], load: Load) -> float | None:
    """Of the turns that waited at any time after the warm-up. An error is an endless wait."""
    end_seconds = load.warmup_seconds + load.seconds
    waits = []
    for turn in turns:
        served_seconds = turn.first_token_seconds or end_seconds
        if served_seconds > load.warmup_seconds:
            waits.append(math.inf if turn.failed else served_seconds - turn.first_try_seconds)
    return sorted(waits)[math.ceil(0.95 * len(waits)) - 1] if waits else None


def report(runs: Mapping[str, Figures], load: Load, engines: str, cache_tokens: int) -> str:
    """`cache_tokens` is what all the engines hold together."""
    return (
        f"{table(HEADER, rows(runs))}\n\n{load.agents} agents, whose prompts are "
        f"{load.working_set_tokens / cache_tokens:.1f} times what the caches hold, for "
        f"{load.seconds:g} s after {load.warmup_seconds:g} s of warm-up.\n"
        f"Live, on {engines} and {machine()}."
    )


def rows(runs: Mapping[str, Figures]) -> list[list[str]]:
    """The cells under `HEADER` for routers that had the same load."""
    return [
        [name, *_cells(run), *_ratios(None if name == KVHOME else runs.get(KVHOME), run)]
        for name, run in runs.items()
    ]


def _cells(run: Figures) -> list[str]:
    return [
        f"{run.turns_per_second:.2f}",
        shown("{:.0%}", run.hit_rate),
        shown("{:.2f} s", run.median_turn_seconds),
        f"{run.longest_wait_seconds:.1f} s",
        f"{run.refusals:,}",
        f"{run.failed_turns:,}",
    ]


def _ratios(ours: Figures | None, theirs: Figures) -> list[str]:
    if ours is None:
        return ["-", "-"]
    turns = ratio(ours.turns_per_second, theirs.turns_per_second)
    wait = ratio(ours.longest_wait_seconds, theirs.longest_wait_seconds)
    return [shown("{:.2f} times", each) for each in (turns, wait)]


def shown(pattern: str, value: float | None) -> str:
    return "-" if value is None else pattern.format(value)
