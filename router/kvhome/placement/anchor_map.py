"""Which nodes hold each prefix that sessions may share."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from kvhome.v1.state_pb2 import Prefix

MAX_ANCHORS = 500_000


class Anchored(NamedTuple):
    epoch: int
    used_at: float
    version: int


# Nearly every anchor has one holder. As a plain tuple it takes half the memory of a dict, and the
# garbage collector passes it over.
Sole = tuple[str, int, float, int]


class AnchorMap:
    def __init__(self) -> None:
        # Oldest first.
        self._holders: OrderedDict[int, Sole | dict[str, Anchored]] = OrderedDict()

    def holders(self, anchor: int) -> dict[str, Anchored]:
        """To read only. The latest to join comes last."""
        held = self._holders.get(anchor) or {}
        return {held[0]: Anchored(*held[1:])} if isinstance(held, tuple) else held

    def put(self, prefix: Prefix) -> None:
        anchor, node = prefix.hash, sys.intern(prefix.node)
        held = self._holders.pop(anchor, None)
        if held is None:
            self._holders[anchor] = node, prefix.epoch, prefix.used_at, prefix.version
        else:
            several = {held[0]: Anchored(*held[1:])} if isinstance(held, tuple) else held
            several[node] = Anchored(prefix.epoch, prefix.used_at, prefix.version)
            self._holders[anchor] = several
        if len(self._holders) > MAX_ANCHORS:
            self._holders.popitem(last=False)

    def drop(self, anchor: int, node: str) -> None:
        held = self._holders.get(anchor)
        if isinstance(held, dict):
            held.pop(node, None)
        if held == {} or (isinstance(held, tuple) and held[0] == node):
            del self._holders[anchor]

    def expire(self, before: float, most: int) -> None:
        for _ in range(min(most, len(self._holders))):
            holders = self.holders(next(iter(self._holders)))
            if any(held.used_at > before for held in holders.values()):
                return
            self._holders.popitem(last=False)

    def records(self) -> Iterator[Prefix]:
        for anchor in list(self._holders):
            for node, (epoch, used_at, version) in list(self.holders(anchor).items()):
                yield Prefix(version=version, hash=anchor, node=node, epoch=epoch, used_at=used_at)
