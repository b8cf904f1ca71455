"""Which first tokens of a model are late, and what that is charged in seconds."""

from typing import NamedTuple

# The slowest first tokens are late, by this share of all, since fleets are judged by their p95.
LATE_SHARE = 0.05
# Each late one raises the limit by this share, so it follows a new load within some hundred turns.
STEP = 0.05
# A late turn is charged this many times the limit. With less, a long prompt holds up warm turns
# to save itself a short wait. With more, it waits minutes to save them very little.
LATE_MULTIPLE = 80
# The charge grows evenly between these two shares of the limit, since times are estimates, and a
# turn that is held up has a prefill of its own to add.
FROM_SHARE, TO_SHARE = 0.4, 1.25


class Lateness(NamedTuple):
    limit_seconds: float

    def after(self, seconds: float, least_seconds: float) -> "Lateness":
        """Takes in one more turn. The steps up and down cancel where LATE_SHARE of all are late."""
        step = STEP * ((seconds > self.limit_seconds) - LATE_SHARE) / (1 - LATE_SHARE)
        return Lateness(max(least_seconds, self.limit_seconds * (1 + step)))

    def charge(self, seconds: float) -> float:
        return LATE_MULTIPLE * self.limit_seconds * min(1.0, max(0.0, self._depth(seconds)))

    def mean_charge(self, shortest_seconds: float, longest_seconds: float) -> float:
        """Of turns whose times are spread evenly between these two."""
        low, high = self._depth(shortest_seconds), self._depth(longest_seconds)
        if high <= low:
            return self.charge(shortest_seconds)
        return LATE_MULTIPLE * self.limit_seconds * (_area(high) - _area(low)) / (high - low)

    def _depth(self, seconds: float) -> float:
        """0 where the charge begins, and 1 where it is whole."""
        return (seconds / self.limit_seconds - FROM_SHARE) / (TO_SHARE - FROM_SHARE)


def _area(depth: float) -> float:
    """Under the charge's curve, up to this depth."""
    return min(1.0, max(0.0, depth)) ** 2 / 2 + max(0.0, depth - 1)
