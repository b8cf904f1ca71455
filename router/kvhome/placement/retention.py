"""How long an idle prefix stays in a node's cache."""

import math

# Uses this close together are counted as one time.
BUCKET_SECONDS = 5
# A miss can have other causes than eviction, so it moves the estimate only part of the way.
STEP = 0.25


class RetentionEstimate:
    """Caches drop what was used longest ago. So a prefix lasts until newer ones fill the room.

    The room is the cache's stated size at first, and then what hits and misses show it to be.
    """

    def __init__(self) -> None:
        self.seconds = math.inf
        self._learned_room_tokens: float | None = None
        # Something last used then was missing, so all that is older is gone too.
        self._missed_at = -math.inf
        # What the map says that the node was given, by the time of its last use.
        self._tokens: dict[int, int] = {}
        self._total_tokens = 0

    def count(self, tokens: int, used_at: float) -> None:
        """Negative tokens take back an earlier count."""
        bucket = int(used_at // BUCKET_SECONDS)
        left = self._tokens.pop(bucket, 0) + tokens
        if left:
            self._tokens[bucket] = left
        self._total_tokens += tokens

    @property
    def empty(self) -> bool:
        return not self._tokens

    def likely(self, used_at: float, now: float) -> bool:
        return now - used_at < self.seconds and used_at > self._missed_at

    def estimate(self, stated_tokens: int | None, now: float) -> None:
        room = self._room_tokens(stated_tokens)
        self.seconds = math.inf
        for bucket in sorted(self._tokens, reverse=True) if self._total_tokens > room else ():
            room -= self._tokens[bucket]
            if room < 0:
                self.seconds = max(BUCKET_SECONDS, now - bucket * BUCKET_SECONDS)
                break

    def missed(self, used_at: float, stated_tokens: int | None, now: float) -> None:
        """A prefix that was likely to be there was not."""
        room, newer = self._room_tokens(stated_tokens), self._tokens_since(used_at)
        self._missed_at = max(self._missed_at, used_at)
        room = min(room, self._total_tokens)
        self._learned_room_tokens = room + (min(room, newer) - room) * STEP
        self.estimate(stated_tokens, now)

    def hit(self, used_at: float, stated_tokens: int | None, now: float) -> None:
        """A prefix that was taken for lost was there."""
        room, newer = self._room_tokens(stated_tokens), self._tokens_since(used_at)
        if used_at <= self._missed_at:
            self._missed_at = -math.inf
        if newer > room:
            self._learned_room_tokens = room + (newer - room) * STEP
        self.estimate(stated_tokens, now)

    def _room_tokens(self, stated_tokens: int | None) -> float:
        return self._learned_room_tokens or stated_tokens or math.inf

    def _tokens_since(self, used_at: float) -> int:
        since = used_at // BUCKET_SECONDS
        return sum(tokens for bucket, tokens in self._tokens.items() if bucket >= since)
