"""Writes this replica's changes to etcd behind the requests, batched and coalesced."""

import asyncio
import random
import time
from dataclasses import dataclass
from itertools import islice

from kvhome.cluster import records
from kvhome.cluster.etcd import Etcd, Put
from kvhome.placement.store import (
    KINDS,
    UNTIL_DELETED,
    WHILE_ITS_WRITER_RUNS,
    ExpiringRecord,
    Record,
)

# etcd allows 128 operations in a transaction, nested ones included.
BATCH_RECORDS = 100
MAX_WAITING_RECORDS = 100_000
# A transaction costs as much CPU as all the rest of routing a turn, whatever its size. So sessions'
# records wait this long for company, which also keeps them out of the way of a quick first token.
LINGER_SECONDS = 0.02
# When a lease ends, etcd deletes all its keys at once and blocks other writes meanwhile.
LEASE_KEYS = 2000
LEASE_OPEN_SECONDS = 300


@dataclass
class _Lease:
    id: int
    closes_at: float
    keys: int = 0


class Publisher:
    def __init__(self, root: bytes) -> None:
        self._root = root
        # Drains and replicas' reports go first, and are written even when etcd is short of space.
        self._urgent: dict[str, Record] = {}
        self._waiting: dict[str, Record] = {}
        self._due = asyncio.Event()
        self._lingering: asyncio.TimerHandle | None = None
        self._leases: dict[float, _Lease] = {}
        self.paused = False
        # Records were left out, so etcd must be compared with the local state again.
        self.dropped = False

    @property
    def backlog(self) -> int:
        return len(self._urgent) + len(self._waiting)

    def is_published(self, record: Record) -> bool:
        key = records.key_of(record)
        return key not in self._urgent and key not in self._waiting

    def add(self, record: Record) -> None:
        key = records.key_of(record)
        urgent = not isinstance(record, ExpiringRecord)
        queue = self._urgent if urgent else self._waiting
        if key in queue:
            queue[key] = max(queue[key], record, key=lambda each: each.version)
        elif queue is self._urgent or len(queue) < MAX_WAITING_RECORDS:
            queue[key] = record
        else:
            self.dropped = True
        if urgent:
            self._due.set()
        elif self._lingering is None:
            self._lingering = asyncio.get_running_loop().call_later(LINGER_SECONDS, self._due.set)

    async def run(self, etcd: Etcd, replica_lease: int) -> None:
        """A record stays queued until etcd has confirmed it."""
        self._leases.clear()  # this may be another etcd than the last
        while True:
            self._due.clear()
            if self._lingering:
                self._lingering.cancel()
                self._lingering = None
            batch = dict(islice(self._urgent.items(), BATCH_RECORDS))
            if not self.paused:
                batch.update(islice(self._waiting.items(), BATCH_RECORDS - len(batch)))
            if batch:
                await self._write(batch, etcd, replica_lease)
            if len(batch) < BATCH_RECORDS:
                await self._due.wait()

    def pause(self, paused: bool) -> None:
        self.paused = paused
        self._due.set()

    async def _write(self, batch: dict[str, Record], etcd: Etcd, replica_lease: int) -> None:
        puts = [
            Put(
                self._root + key.encode(),
                records.encode(record),
                await self._lease_for(record, etcd, replica_lease),
            )
            for key, record in batch.items()
        ]
        await etcd.put_unless_greater(puts)
        for key, record in batch.items():
            for queue in (self._urgent, self._waiting):
                if queue.get(key) is record:
                    del queue[key]

    async def _lease_for(self, record: Record, etcd: Etcd, replica_lease: int) -> int:
        seconds = KINDS[type(record)].lifetime_seconds
        if seconds == UNTIL_DELETED:
            return 0
        if seconds == WHILE_ITS_WRITER_RUNS:
            return replica_lease
        lease = self._leases.get(seconds)
        if lease is None or lease.keys >= LEASE_KEYS or time.monotonic() > lease.closes_at:
            # The jitter keeps leases that were granted together from ending together.
            granted = await etcd.grant(int(seconds + LEASE_OPEN_SECONDS * random.uniform(1, 2)))
            lease = self._leases[seconds] = _Lease(granted, time.monotonic() + LEASE_OPEN_SECONDS)
        lease.keys += 1
        return lease.id
