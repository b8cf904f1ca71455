"""The fleet's figures over time, for charts."""

from collections import deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from kvhome.insight.record import TurnRecord
from kvhome.insight.tally import add_counts, count_seconds, percentiles

Window = Literal["15m", "1h", "24h"]


class Scale(NamedTuple):
    step_seconds: int
    steps: int


SCALES: dict[Window, Scale] = {"15m": Scale(10, 90), "1h": Scale(60, 60), "24h": Scale(900, 96)}
# It divides every step above.
FINEST_SECONDS = SCALES["15m"].step_seconds


class Step(Struct, array_like=True, gc=False):
    """One replica's sums over one step of a chart."""

    at: float
    requests: int = 0
    failed: int = 0
    # The router's own 429s and 5xx.
    refused: int = 0
    measured_tokens: int = 0
    cached_tokens: int = 0
    reread_tokens: int = 0
    first_tokens: dict[int, int] = {}
    # The highest that was seen. The queue is this replica's, and the sizes are the fleet's.
    waiting: int = 0
    working_set_tokens: int = 0
    capacity_tokens: int = 0

    def count(self, turn: TurnRecord) -> None:
        self.requests += 1
        if turn.failed:
            self.failed += 1
        if not turn.session:
            return
        if turn.cache_read_tokens is not None and not turn.estimated:
            self.measured_tokens += turn.prompt_tokens or 0
            self.cached_tokens += turn.cache_read_tokens
            self.reread_tokens += turn.reread_tokens or 0
        if turn.first_token_seconds is not None:
            count_seconds(self.first_tokens, turn.first_token_seconds)

    def add(self, other: "Step") -> None:
        self.requests += other.requests
        self.failed += other.failed
        self.refused += other.refused
        self.measured_tokens += other.measured_tokens
        self.cached_tokens += other.cached_tokens
        self.reread_tokens += other.reread_tokens
        add_counts(self.first_tokens, other.first_tokens)
        self.waiting = max(self.waiting, other.waiting)
        self.working_set_tokens = max(self.working_set_tokens, other.working_set_tokens)
        self.capacity_tokens = max(self.capacity_tokens, other.capacity_tokens)


class Series:
    """Requests are counted in `open` when they end."""

    def __init__(self, now: float) -> None:
        self.open = Step(now - now % FINEST_SECONDS)
        self._steps = {name: deque[Step](maxlen=scale.steps) for name, scale in SCALES.items()}

    def advance(self, now: float) -> bool:
        """Returns whether a new step has begun."""
        if now < (last := self.open).at + FINEST_SECONDS:
            return False
        for window, steps in self._steps.items():
            at = last.at - last.at % SCALES[window].step_seconds
            if not steps or steps[-1].at != at:
                steps.append(Step(at))
            steps[-1].add(last)
        self.open = Step(now - now % FINEST_SECONDS)
        self.open.working_set_tokens = last.working_set_tokens
        self.open.capacity_tokens = last.capacity_tokens
        return True

    def steps(self, window: Window) -> list[Step]:
        """The last two may be parts of one."""
        return [*self._steps[window], self.open]


class Point(Struct):
    """One step of the whole cluster. None is what was not measured."""

    at: float
    requests: int
    failed: int
    refused: int
    hit_rate: float | None
    # What the hit rate would have been with no token computed twice.
    ideal_hit_rate: float | None
    first_token_p50_seconds: float | None
    first_token_p95_seconds: float | None
    waiting: int
    working_set_tokens: int
    capacity_tokens: int | None


def merge(replicas: Iterable[Iterable[Step]], window: Window, now: float) -> list[Point]:
    """It has no point for a time when none of the replicas was running."""
    step_seconds, most = SCALES[window]
    merged: dict[float, Step] = {}
    queues: dict[float, dict[int, int]] = {}
    for replica, steps in enumerate(replicas):
        for step in steps:
            if (at := step.at - step.at % step_seconds) > now - most * step_seconds:
                merged.setdefault(at, Step(at)).add(step)
                queue = queues.setdefault(at, {})
                queue[replica] = max(queue.get(replica, 0), step.waiting)
    return [_point(merged[at], sum(queues[at].values())) for at in sorted(merged)]


def _point(step: Step, waiting: int) -> Point:
    measured, ideal = step.measured_tokens, step.cached_tokens + step.reread_tokens
    median, tail = percentiles(step.first_tokens, (0.5, 0.95))
    return Point(
        at=step.at,
        requests=step.requests,
        failed=step.failed,
        refused=step.refused,
        hit_rate=step.cached_tokens / measured if measured else None,
        ideal_hit_rate=min(1.0, ideal / measured) if measured else None,
        first_token_p50_seconds=median,
        first_token_p95_seconds=tail,
        waiting=waiting,
        working_set_tokens=step.working_set_tokens,
        capacity_tokens=step.capacity_tokens or None,
    )
