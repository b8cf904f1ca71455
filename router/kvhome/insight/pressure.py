"""Whether there is evidence that a node's cache has pushed a prefix out."""

from collections import deque
from enum import Enum, auto
from itertools import takewhile

from kvhome.placement.cache import tokens_of
from kvhome.placement.node import Node
from kvhome.placement.state import FleetState
from kvhome.v1.state_pb2 import Branch, Copy

# The map does not see replies or partly filled blocks, so this share of a cache may be all of it.
FULL_SHARE = 0.7
# With less than this share in use, no error in the map or the stated size explains a loss.
IDLE_SHARE = 0.35
# How many of a node's latest turns that left dead blocks behind are remembered.
MAX_LEFTOVERS = 1024


class Pressure(Enum):
    IDLE = auto()  # too little has come since to push anything out
    UNCLEAR = auto()
    LIKELY = auto()  # more has come than the prefix is long, to a cache of unknown size
    FULL = auto()


class Traffic:
    """What one node was sent. The map has every replica's conversations, as they now stand."""

    def __init__(self) -> None:
        # When a spoilt prefix was computed anew, and its tokens. The old ones still take room.
        self._leftovers: deque[tuple[float, int]] = deque(maxlen=MAX_LEFTOVERS)

    def note_leftover(self, tokens: int, now: float) -> None:
        self._leftovers.append((now, tokens))

    def pressure(
        self, node: Node, since: float, own: tuple[int, int], kept_tokens: int, lost_tokens: int
    ) -> Pressure:
        """On the branch `own`, which the node last used at `since`."""
        others = tokens_of(entry for entry in node.cache.since(since) if entry.key != own)
        recent = takewhile(lambda each: each[0] > since, reversed(self._leftovers))
        others += sum(tokens for _, tokens in recent)
        if others < lost_tokens / 2:
            return Pressure.IDLE
        # The learned size is no evidence, since it is learned from the very losses being judged.
        if not (capacity := node.cache.stated_tokens):
            return Pressure.LIKELY if others >= lost_tokens else Pressure.UNCLEAR
        share = (others + kept_tokens) / capacity
        if share >= FULL_SHARE:
            return Pressure.FULL
        return Pressure.IDLE if share < IDLE_SHARE else Pressure.UNCLEAR


def worker_saw_eviction(state: FleetState, before: Branch, copy: Copy, tokens: float) -> bool:
    """Of some of the first `tokens`, after the turn `before` had used them."""
    eviction = state.store.evictions.get((before.session, before.branch, copy.node))
    if eviction is None:
        return False
    if eviction.kept_tokens >= tokens:  # a later turn may have stored the evicted blocks again
        return eviction.turn > before.turn
    return eviction.turn >= before.turn or eviction.used_at > before.used_at - copy.idle_seconds
