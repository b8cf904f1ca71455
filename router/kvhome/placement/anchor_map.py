"""Which nodes hold each prefix that sessions may share."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from kvhome.v1.state_pb2 import Prefix

MAX_ANCHORS = 500_000
# One table of them all would stall streams each time that it grew.
SHARDS = 16


class Anchored(NamedTuple):
    epoch: int
    used_at: float
    version: int


# Nearly every anchor has one holder. As a plain tuple it takes half the memory of a dict, and the
# garbage collector passes it over.
Sole = tuple[str, int, float, int]


class AnchorMap:
    def __init__(self) -> None:
        # By the anchor's last bits, each oldest first.
        self._shards: list[OrderedDict[int, Sole | dict[str, Anchored]]] = [
            OrderedDict() for _ in range(SHARDS)
        ]

    def holders(self, anchor: int) -> dict[str, Anchored]:
        """To read only. The latest to join comes last."""
        held = self._shards[anchor % SHARDS].get(anchor) or {}
        return {held[0]: Anchored(*held[1:])} if isinstance(held, tuple) else held

    def put(self, prefix: Prefix) -> None:
        anchor, node = prefix.hash, sys.intern(prefix.node)
        shard = self._shards[anchor % SHARDS]
        held = shard.pop(anchor, None)
        if held is None:
            shard[anchor] = node, prefix.epoch, prefix.used_at, prefix.version
        else:
            several = {held[0]: Anchored(*held[1:])} if isinstance(held, tuple) else held
            several[node] = Anchored(prefix.epoch, prefix.used_at, prefix.version)
            shard[anchor] = several
        if len(shard) * SHARDS > MAX_ANCHORS:
            shard.popitem(last=False)

    def drop(self, anchor: int, node: str) -> None:
        shard = self._shards[anchor % SHARDS]
        held = shard.get(anchor)
        if isinstance(held, dict):
            held.pop(node, None)
        if held == {} or (isinstance(held, tuple) and held[0] == node):
            del shard[anchor]

    def expire(self, before: float, most: int) -> None:
        for shard in self._shards:
            for _ in range(min(most // SHARDS + 1, len(shard))):
                if any(held.used_at > before for held in self.holders(next(iter(shard))).values()):
                    break
                shard.popitem(last=False)

    def records(self) -> Iterator[Prefix]:
        for anchor in chain.from_iterable(map(list, self._shards)):
            for node, (epoch, used_at, version) in list(self.holders(anchor).items()):
                yield Prefix(version=version, hash=anchor, node=node, epoch=epoch, used_at=used_at)
