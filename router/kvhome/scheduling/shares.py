"""How the caches of one model's nodes are shared out among tenants, and who has had the most.

Each active tenant is due a part of the caches in proportion to its weight. Batch work is due
nothing. What one leaves unused, the others may take until it is wanted back.
"""

from collections import Counter
from collections.abc import Collection
from enum import Enum, auto

from kvhome.placement.cache import Owner

# Each request weighs this much more than the one before, so that the last few hundred count.
SERVICE_GROWTH = 1.005
# The sums are scaled back once they have grown by this factor.
MAX_SERVICE_SCALE = 1e6


class Standing(Enum):
    """What a cold prompt's claim on a full cache is."""

    OWED = auto()  # It fits its tenant's share, and others hold more than theirs.
    PLAIN = auto()  # It may take what is free.
    YIELDS = auto()  # It does not fit its tenant's share, and a tenant below its own is waiting.


class Shares:
    """Of one base model, as of the last review and the requests that have been let in since."""

    def __init__(
        self, room_tokens: float, held_tokens: Counter[Owner], waiting: Collection[Owner]
    ) -> None:
        self._room_tokens, self._held_tokens = room_tokens, held_tokens
        self._active = {*held_tokens, *waiting}
        self._weights = sum(owner.weight for owner in self._active if not owner.batch)
        self._any_is_over = any(self.excess_tokens(owner) > 0 for owner in self._active)
        self._waiting_below = {owner for owner in waiting if self.excess_tokens(owner) < 0}

    def is_contended(self, owner: Owner) -> bool:
        """Whether anybody else has a claim on the nodes, as they always have against batch work."""
        return owner.batch or any(other != owner for other in self._active)

    def excess_tokens(self, owner: Owner) -> float:
        """How much more than its share it holds. One that is alone has no share to exceed."""
        if not self.is_contended(owner):
            return 0
        if owner.batch:
            return self._held_tokens[owner]
        weights = self._weights if owner in self._active else self._weights + owner.weight
        return self._held_tokens[owner] - self._room_tokens * owner.weight / weights

    def standing(self, owner: Owner, tokens: float) -> Standing:
        if self.excess_tokens(owner) + tokens <= 0:
            return Standing.OWED if self._any_is_over else Standing.PLAIN
        if self._waiting_below and owner not in self._waiting_below:
            return Standing.YIELDS
        return Standing.PLAIN

    def record(self, owner: Owner, tokens: int) -> None:
        """The owner's part of the working sets has grown by so much."""
        self._held_tokens[owner] += tokens
        if owner not in self._active and not owner.batch:
            self._weights += owner.weight
        self._active.add(owner)


class Service:
    """The tokens that have lately been computed for each owner, over its weight."""

    def __init__(self) -> None:
        self._tokens: dict[Owner, float] = {}
        self._scale = 1.0

    def of(self, owner: Owner) -> float:
        return self._tokens.get(owner, 0.0)

    def record(self, owner: Owner, tokens: float) -> None:
        self._tokens[owner] = self.of(owner) + tokens / owner.weight * self._scale
        self._scale *= SERVICE_GROWTH
        if self._scale > MAX_SERVICE_SCALE:  # This also forgets the owners that have gone.
            scale, self._scale = self._scale, 1.0
            self._tokens = {each: n / scale for each, n in self._tokens.items() if n > scale}
