"""The agent's tie to etcd: its leased record and its evictions out, and drain reports in."""

import asyncio
import itertools
import logging
import time
from contextlib import suppress

from kvhome.cluster import records
from kvhome.cluster.etcd import Access, Denied, Etcd, EtcdError
from kvhome.cluster.link import MAX_QUOTA_SHARE, WrongSecret, root_of, secret_check
from kvhome.cluster.publisher import Publisher
from kvhome.errors import UserError
from kvhome.placement.state import Record
from kvhome.prompt.fingerprint import Key
from kvhome.tasks import race
from kvhome.v1.state_pb2 import Eviction, Worker

log = logging.getLogger(__name__)

LEASE_SECONDS = 10
HEARTBEAT_SECONDS = 2
RETRY_SECONDS = 0.5
UPKEEP_SECONDS = 30


class Registration:
    def __init__(self, access: Access, cluster: str, secret: str, worker: Worker) -> None:
        self._access, self._worker = access, worker
        self._root = root_of(cluster)
        self._secret_check = secret_check(Key().within(secret))
        self._publisher = Publisher(self._root)
        self._version = 0
        self._etcd: Etcd | None = None
        self._was_connected = False

    @property
    def is_current(self) -> bool:
        """Whether etcd has the record as it stands."""
        return bool(self._etcd and self._worker.uid and self._publisher.is_published(self._worker))

    def update(self, **fields: str | float) -> None:
        """Nothing is written until there is a `uid`, which says that the engine has answered."""
        if any(getattr(self._worker, name) != value for name, value in fields.items()):
            for name, value in fields.items():
                setattr(self._worker, name, value)
            self._announce()

    def publish(self, record: Eviction | Worker) -> None:
        # From the clock, so that it outranks what an earlier agent left.
        self._version = record.version = max(self._version + 1, time.time_ns() // 1000)
        self._publisher.add(record)

    async def read(self, prefix: str) -> list[Record]:
        if self._etcd is None:
            raise EtcdError("not connected")
        found = []
        async for page in self._etcd.pages(self._root + prefix.encode(), 0):
            for key, value, _ in page:
                with suppress(ValueError):
                    found.append(records.decode(key[len(self._root) :].decode(), value or b""))
        return found

    async def run(self) -> None:
        endpoints = self._access.endpoints
        for attempt, endpoint in enumerate(itertools.cycle(endpoints), 1):
            try:
                async with Etcd.connect(endpoint, self._access) as etcd:
                    await self._serve(etcd)
            except EtcdError as error:
                if isinstance(error, Denied | WrongSecret) and not self._was_connected:
                    raise UserError(f"etcd at {endpoint}: {error}") from None
                if self._etcd or attempt <= len(endpoints):
                    log.warning("etcd at %s: %s; trying again", endpoint, error)
                self._etcd = None
            if attempt % len(endpoints) == 0:
                await asyncio.sleep(RETRY_SECONDS)

    async def _serve(self, etcd: Etcd) -> None:
        claim = await etcd.claim(self._root + records.SECRET_KEY.encode(), self._secret_check)
        if claim.value != self._secret_check:
            raise WrongSecret("KVHOME_SECRET is not the one that this cluster was started with")
        lease = await etcd.grant(LEASE_SECONDS)
        if self._was_connected:
            log.info("etcd is back")
        self._etcd, self._was_connected = etcd, True
        self._announce()
        try:
            await race(self._publisher.run(etcd, lease), _renew(etcd, lease), self._upkeep(etcd))
        except asyncio.CancelledError:
            with suppress(EtcdError):
                await etcd.revoke(lease)
            raise

    async def _upkeep(self, etcd: Etcd) -> None:
        """Like the routers, it writes nothing about sessions to an etcd that is filling up."""
        while True:
            with suppress(Denied):  # from 3.6, only the root role may ask
                space = await etcd.space()
                self._publisher.paused = space.used_bytes > space.quota_bytes * MAX_QUOTA_SHARE
            await asyncio.sleep(UPKEEP_SECONDS)
            self._announce()  # in case a record with a later clock was in the way

    def _announce(self) -> None:
        if self._worker.uid:
            record = Worker()
            record.CopyFrom(self._worker)
            self.publish(record)


async def _renew(etcd: Etcd, lease: int) -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        await etcd.renew(lease)
