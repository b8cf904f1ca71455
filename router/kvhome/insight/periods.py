"""A replica's totals by time: by the minute at first, and more coarsely as they age."""

import zlib
from collections import deque
from typing import NamedTuple

from msgspec import msgpack

from kvhome.insight.totals import Totals

MINUTE, HOUR, DAY = 60, 3600, 86_400
# The length of each tier's periods, and how long they stay in it. The last covers two months.
TIERS = ((MINUTE, HOUR), (HOUR, 2 * DAY), (DAY, 62 * DAY))


class Period(NamedTuple):
    start: float
    end: float
    # Compressed, which takes a twentieth of the memory.
    packed: bytes

    @classmethod
    def of(cls, start: float, end: float, totals: Totals) -> "Period":
        return cls(start, end, zlib.compress(msgpack.encode(totals), 1))

    def totals(self) -> Totals:
        return msgpack.decode(zlib.decompress(self.packed), type=Totals)


class Periods:
    """Requests are counted in `open` when they end."""

    def __init__(self, now: float) -> None:
        self.open, self._opened_at = Totals(), now - now % MINUTE
        # The sum of all the periods that have closed, including those that are no longer kept.
        self.closed = Totals()
        # It has no period from before this time.
        self.kept_since = now
        self._tiers = [deque[Period]() for _ in TIERS]

    def advance(self, now: float) -> None:
        if now < (end := self._opened_at + MINUTE):
            return
        if self.open.accounts:
            self.closed.add(self.open)
            self._tiers[0].append(Period.of(self._opened_at, end, self.open))
        self.open, self._opened_at = Totals(), now - now % MINUTE
        for index, (tier, (_, kept_seconds)) in enumerate(zip(self._tiers, TIERS, strict=True)):
            while tier and tier[0].end <= now - kept_seconds:
                self._age(tier.popleft(), index + 1)

    def between(self, since: float, until: float) -> list[Period]:
        """In order. Both times are rounded down to a period's start, so that spans which meet
        share no request and miss none."""
        periods = [period for tier in reversed(self._tiers) for period in tier]
        periods.append(Period.of(self._opened_at, self._opened_at + MINUTE, self.open))
        return [period for period in periods if since < period.end <= until]

    def forget(self, node: str) -> None:
        self.open.forget(node)
        self.closed.forget(node)

    def _age(self, period: Period, index: int) -> None:
        if index == len(TIERS):
            self.kept_since = period.end
            return
        tier, start = self._tiers[index], period.start - period.start % TIERS[index][0]
        totals = period.totals()
        if tier and tier[-1].start == start:
            totals.add(tier.pop().totals())
        tier.append(Period.of(start, period.end, totals))
