"""What one node's counts of cached tokens show of how it counts."""

from math import gcd

# Counts that have to differ before their common divisor is believed to be the block size.
CONVINCING_COUNTS = 5
# Until then, the largest block that engines use by default for a plain attention model.
USUAL_BLOCK_TOKENS = 128


class Counts:
    def __init__(self) -> None:
        self._reports = False
        self._divisor = 0
        self._seen: set[int] = set()

    def read(self, cached_tokens: int | None) -> int | None:
        """Some engines leave a zero out. Once a node has given a count, its silence is zero."""
        if cached_tokens is None:
            return 0 if self._reports else None
        self._reports = True
        self._divisor = gcd(self._divisor, cached_tokens)
        if cached_tokens and len(self._seen) < CONVINCING_COUNTS:
            self._seen.add(cached_tokens)
        return cached_tokens

    @property
    def block_tokens(self) -> int:
        """An engine caches whole blocks, so every count is a multiple of this."""
        if len(self._seen) == CONVINCING_COUNTS:
            return self._divisor
        return min(self._divisor or USUAL_BLOCK_TOKENS, USUAL_BLOCK_TOKENS)
