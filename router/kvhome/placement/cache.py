"""What a node's KV cache is thought to hold, and how much it can."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

from kvhome.placement.rate import MAX_STEP

# Each miss takes this share off the capacity that is relied on, down to the floor, and each hit
# gives back the last share of what is missing. So a fleet that is thrashing backs off quickly.
BACK_OFF, MIN_TRUST, REGAIN = 0.05, 0.6, 0.03
# A miss with less than this many times its own size used since is not the cache's being full.
MIN_EVICTING_SIZES = 2
# The horizon is worked out again once this share of the capacity has been added or taken.
HORIZON_PRECISION = 0.005


class Entry(Struct, frozen=True, order=True, gc=False):
    """One branch's blocks."""

    # Infinite while a request is using them.
    used_at: float
    key: tuple[int, int]
    own_tokens: int
    # A beginning that it has in common with others, and that the cache holds once.
    shared: int
    shared_tokens: int
    # False for the copy that a session left behind when it moved.
    at_home: bool = True


class CacheModel:
    """Caches drop what was used longest ago, so a prefix lasts until newer ones fill the room.

    The room is the stated size at first, and then what hits and misses show it to be.
    """

    def __init__(self) -> None:
        self.stated_tokens: int | None = None
        self._learned_tokens: float | None = None
        self._trust = 1.0
        # Whether it has been seen to run out of room, and how often it keeps what it has room for.
        self.has_evicted = False
        self.keeps_share = 1.0
        # Something last used then was missing, so all that is older is gone too.
        self._missed_at = -math.inf
        self.entries: dict[tuple[int, int], Entry] = {}
        self._oldest_first: list[Entry] = []
        # With shared beginnings counted for each entry, and so an upper bound.
        self.total_tokens = 0
        # What was last used at this time or before is gone, as of this capacity and these changes.
        self._horizon, self._horizon_tokens, self._changed_tokens = -math.inf, math.inf, 0

    @property
    def size_tokens(self) -> float:
        return self._learned_tokens or self.stated_tokens or math.inf

    @property
    def capacity_tokens(self) -> float:
        """As much of its size as is relied on."""
        return self.size_tokens * self._trust

    def put(self, entry: Entry) -> None:
        if entry.key in self.entries:
            self.remove(entry.key)
        self.entries[entry.key] = entry
        insort(self._oldest_first, entry)
        self.total_tokens += entry.own_tokens + entry.shared_tokens
        self._changed_tokens += entry.own_tokens + 1

    def remove(self, key: tuple[int, int]) -> None:
        if entry := self.entries.pop(key, None):
            del self._oldest_first[bisect_left(self._oldest_first, entry)]
            self.total_tokens -= entry.own_tokens + entry.shared_tokens
            self._changed_tokens += entry.own_tokens + 1

    def clear(self) -> None:
        for key in list(self.entries):
            self.remove(key)

    @property
    def horizon(self) -> float:
        """The last use of the latest prefix that has been pushed out."""
        capacity = self.capacity_tokens
        if self.total_tokens <= capacity:
            return self._missed_at
        drift = self._changed_tokens + abs(capacity - self._horizon_tokens)
        if drift > HORIZON_PRECISION * capacity:
            self._horizon, self._horizon_tokens, self._changed_tokens = -math.inf, capacity, 0
            seen = set()
            for entry in reversed(self._oldest_first):
                capacity -= entry.shared_tokens * (entry.shared not in seen)
                seen.add(entry.shared)
                # A prefix loses its end first. With half of it left, it is still worth going to.
                if capacity < entry.own_tokens / 2 and entry.used_at < math.inf:
                    self._horizon = entry.used_at
                    break
                capacity -= entry.own_tokens
        return max(self._horizon, self._missed_at)

    def holds(self, key: tuple[int, int]) -> bool:
        return key in self.entries and self.entries[key].used_at > self.horizon

    def since(self, used_at: float) -> list[Entry]:
        return self._oldest_first[
            bisect_left(self._oldest_first, used_at, key=attrgetter("used_at")) :
        ]

    def record_miss(self, used_at: float, distance_tokens: float, own_tokens: float) -> None:
        """A prefix was gone. The distance is all that had been used since, itself included."""
        if used_at < math.inf:
            self._missed_at = max(self._missed_at, used_at)
        if distance_tokens < MIN_EVICTING_SIZES * own_tokens:
            self.keeps_share *= 1 - BACK_OFF
            return
        self.has_evicted = True
        size = self._learned_tokens or self.stated_tokens or self.total_tokens
        if distance_tokens <= size:
            self._learned_tokens = max(distance_tokens, size / MAX_STEP)
            self._trust = max(MIN_TRUST, self._trust - BACK_OFF)

    def record_hit(self, used_at: float, distance_tokens: float) -> None:
        """A prefix was there. Its distance matters only if it had been taken for lost."""
        if used_at <= self._missed_at:
            self._missed_at = -math.inf
        self._trust += (1 - self._trust) * REGAIN
        self.keeps_share += (1 - self.keeps_share) * BACK_OFF
        # In one step, since a fleet that has begun to thrash gives no more hits to learn from.
        if distance_tokens > self.size_tokens:
            self._learned_tokens = distance_tokens


def tokens_of(entries: Iterable[Entry]) -> int:
    """With each shared beginning counted once."""
    own_tokens, shared = 0, {}
    for entry in entries:
        own_tokens += entry.own_tokens
        shared[entry.shared] = entry.shared_tokens
    return own_tokens + sum(shared.values())
