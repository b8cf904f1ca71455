"""What a node is working on for this replica."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# A prefill that is well past its estimate was colder than we thought. Such overruns have a long
# tail, so expect it to go on for this share of its lateness again.
OVERRUN_SHARE = 0.5


@dataclass(slots=True, eq=False)
class Work:
    prefill_seconds: float
    # Only a stream shows when its prefill ends. Otherwise it is taken to end as estimated.
    streamed: bool


class Ledger:
    """Every `open` is followed by a `close`, after which nothing of that work is left here."""

    def __init__(self) -> None:
        self._open: set[Work] = set()
        # In order of arrival. The engine has been working on these since `_since`.
        self._prefilling: dict[Work, None] = {}
        self._queued_seconds = 0.0
        self._since = 0.0

    @property
    def in_flight(self) -> int:
        return len(self._open)

    def backlog_seconds(self, now: float, patience_seconds: float) -> float:
        """Prefill still to do. Lateness within `patience_seconds` is put down to noise."""
        while self._prefilling:
            first = next(iter(self._prefilling))
            ends = self._since + first.prefill_seconds
            if ends > now:
                return self._queued_seconds - (now - self._since)
            if first.streamed:
                late = max(0.0, now - ends - patience_seconds)
                return self._queued_seconds - first.prefill_seconds + OVERRUN_SHARE * late
            self.prefilled(first, ends)
        return 0.0

    def open(self, work: Work, now: float) -> None:
        if not self.backlog_seconds(now, 0.0) and not self._prefilling:
            self._since, self._queued_seconds = now, 0.0
        self._open.add(work)
        self._prefilling[work] = None
        self._queued_seconds += work.prefill_seconds

    def prefilled(self, work: Work, now: float) -> None:
        if work not in self._prefilling:
            return
        was_first = work is next(iter(self._prefilling))
        del self._prefilling[work]
        self._queued_seconds -= work.prefill_seconds
        self._since = now if was_first else min(now, self._since + work.prefill_seconds)

    def close(self, work: Work, now: float) -> None:
        self.prefilled(work, now)
        self._open.discard(work)

    @contextmanager
    def errand(self) -> Iterator[None]:
        """Counts a request with no prefill to speak of, such as an embedding or a token count."""
        self._open.add(work := Work(0.0, streamed=False))
        try:
            yield
        finally:
            self._open.remove(work)
