"""Keeps the local state up to date with etcd's."""

import asyncio
import gc
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

from kvhome.cluster import records
from kvhome.cluster.etcd import Etcd
from kvhome.placement.anchor_map import KEEP_SECONDS
from kvhome.placement.state import FleetState
from kvhome.placement.store import ExpiringRecord
from kvhome.plumbing import clock
from kvhome.v1.state_pb2 import Replica, Worker

# A few milliseconds of work, after which streams get their turn.
SLICE_RECORDS = 100
# A record is never taken to be older than this, or a writer whose clock is behind would have its
# records forgotten at once. Their leases in etcd end them in good time.
OLDEST_SECONDS = KEEP_SECONDS / 2

T = TypeVar("T")


class Mirror:
    def __init__(self, state: FleetState, root: bytes) -> None:
        self._state, self._root = state, root
        # Every change up to this one has been applied. 0 calls for a full load.
        self.revision = 0
        self.unreadable = 0
        # What this replica has just written, and so has already.
        self.echoes: dict[bytes, bytes] = {}

    async def load(self, etcd: Etcd, revision: int) -> None:
        """Reads everything, then republishes whatever etcd lacks or has an older version of."""
        state, root, self.revision = self._state, self._root, 0
        ours = {}
        async for record in _in_slices(state.store.records()):
            ours[root + records.key_of(record).encode()] = record

        splits = [root + split.encode() for split in records.SPLITS]
        async for page in etcd.pages(root, revision, splits):
            loaded = 0
            async for key, value, _ in _in_slices(page):
                if key in ours and records.version(value or b"") >= ours[key].version:
                    del ours[key]
                self._apply(key, value, just_written=False)
                loaded += 1
            if loaded > SLICE_RECORDS:
                _spare_from_collection()

        async for record in _in_slices(ours.values()):
            if isinstance(record, Worker) or (
                isinstance(record, Replica) and record.id != state.replica
            ):
                state.store.drop(record)  # if it is alive, it will say so itself
            else:
                state.store.publish(record)
        self.revision = revision

    async def follow(self, etcd: Etcd) -> None:
        async for changes in etcd.changes(self._root, self.revision):
            reached = self.revision
            for count, (key, value, reached) in enumerate(changes, 1):  # noqa: B007
                if value is None or self.echoes.pop(key, None) != value:
                    self._apply(key, value, just_written=True)
                if count % SLICE_RECORDS == 0:
                    await asyncio.sleep(0)
            self.revision = reached

    def _apply(self, key: bytes, value: bytes | None, just_written: bool) -> None:
        try:
            name = key.removeprefix(self._root).decode()
            if name == records.SECRET_KEY:
                return
            if value is None:
                if name != f"replicas/{self._state.replica}":  # its lease ran out, but it is alive
                    self._state.store.drop(records.named_by(name))
                return
            record, now = records.decode(name, value), clock.now()
            if isinstance(record, ExpiringRecord):
                record.used_at = max(record.used_at, now - OLDEST_SECONDS)
            self._state.store.merge(record, now, just_written)
        except ValueError:
            self.unreadable += 1


async def _in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    for count, item in enumerate(items, 1):
        yield item
        if count % SLICE_RECORDS == 0:
            await asyncio.sleep(0)


def _spare_from_collection() -> None:
    """Records are in no cycles, and a pass of the collector over them all would stall streams."""
    gc.collect()
    gc.freeze()
