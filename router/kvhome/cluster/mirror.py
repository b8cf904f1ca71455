"""Keeps the local state up to date with etcd's."""

import asyncio
import time
from collections.abc import Sequence

from kvhome.cluster import records
from kvhome.cluster.etcd import Change, Etcd
from kvhome.placement.prefix_map import KEEP_SECONDS
from kvhome.placement.state import SharedState
from kvhome.v1.state_pb2 import Replica, Worker

# A few milliseconds of work, after which streams get their turn.
SLICE_RECORDS = 200
# etcd's lease ends a record. A time from a slow clock must not end it sooner.
OLDEST_SECONDS = KEEP_SECONDS / 2


class Mirror:
    def __init__(self, state: SharedState, root: bytes) -> None:
        self._state, self._root = state, root
        # Every change up to this one has been applied. 0 calls for a full load.
        self.revision = 0
        self.unreadable = 0

    async def load(self, etcd: Etcd, revision: int) -> None:
        """Reads everything, then republishes whatever etcd lacks or has an older version of."""
        state, self.revision = self._state, 0
        ours = {}
        for count, record in enumerate(state.records(), 1):
            ours[self._root + records.key_of(record).encode()] = record
            if count % SLICE_RECORDS == 0:
                await asyncio.sleep(0)

        async for page in etcd.pages(self._root, revision):
            for key, value, _ in page:
                if key in ours and records.version(value or b"") >= ours[key].version:
                    del ours[key]
            await self._apply(page, just_written=False)

        for count, record in enumerate(ours.values(), 1):
            if isinstance(record, Worker) or (
                isinstance(record, Replica) and record.id != state.replica
            ):
                state.drop(record)  # if it is alive, it will say so itself
            else:
                state.publish(record)
            if count % SLICE_RECORDS == 0:
                await asyncio.sleep(0)
        self.revision = revision

    async def follow(self, etcd: Etcd) -> None:
        async for changes in etcd.changes(self._root, self.revision):
            await self._apply(changes, just_written=True)
            if changes:
                self.revision = changes[-1].revision

    async def _apply(self, changes: Sequence[Change], just_written: bool) -> None:
        for count, (key, value, _) in enumerate(changes, 1):
            if count % SLICE_RECORDS == 0:
                await asyncio.sleep(0)
            try:
                name = key.removeprefix(self._root).decode()
                if name == records.SECRET_KEY:
                    continue
                if value is None:
                    self._state.drop(records.named_by(name))
                else:
                    record, now = records.decode(name, value), time.time()
                    if hasattr(record, "used_at"):
                        record.used_at = max(record.used_at, now - OLDEST_SECONDS)
                    self._state.merge(record, now, just_written)
            except ValueError:
                self.unreadable += 1
