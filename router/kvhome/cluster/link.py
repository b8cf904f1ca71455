"""A replica's tie to its cluster: connect, catch up, follow and publish; on any fault, again."""

import asyncio
import itertools
import logging
import time
from contextlib import suppress

from kvhome.cluster.etcd import Access, Compacted, Denied, Etcd, EtcdError
from kvhome.cluster.mirror import Mirror
from kvhome.cluster.publisher import Publisher
from kvhome.cluster.records import SECRET_KEY, encode, key_of
from kvhome.errors import UserError
from kvhome.placement.prefix_map import KEEP_SECONDS
from kvhome.placement.state import SharedState
from kvhome.prompt.fingerprint import Key
from kvhome.tasks import race

log = logging.getLogger(__name__)

NAMESPACE = b"/kvhome/"
REPLICA_LEASE_SECONDS = 6
HEARTBEAT_SECONDS = 1
RETRY_SECONDS = 0.5
# History is kept for between one and two of these, which is ample for a watch to resume.
UPKEEP_SECONDS = 30
# In an etcd that is not ours to compact, leave the rest of the quota to its other users.
MAX_QUOTA_SHARE = 0.5
FLUSH_SECONDS = 2


def root_of(cluster: str) -> bytes:
    return NAMESPACE + f"v1/{cluster}/".encode()


def secret_check(key: Key) -> bytes:
    """What etcd holds under `SECRET_KEY`."""
    return b"%016x" % key.hash(SECRET_KEY)


class WrongSecret(EtcdError):
    pass


class Link:
    def __init__(self, state: SharedState, access: Access, cluster: str, key: Key) -> None:
        self._state, self._access = state, access
        self._root, self._secret_check = root_of(cluster), secret_check(key)
        self.mirror = Mirror(state, self._root)
        self.publisher = Publisher(self._root)
        # Why there is no connection, or None while there is one.
        self.fault: str | None = "not connected yet"
        # Set once the mirror is loaded, or every endpoint has failed to give it.
        self.ready = asyncio.Event()
        # The secret check's first revision. Another one means another etcd, or one made anew.
        self._created_revision = 0
        state.publish, state.cut_off = self.publisher.add, True

    async def run(self) -> None:
        endpoints = self._access.endpoints
        for attempt, endpoint in enumerate(itertools.cycle(endpoints), 1):
            try:
                async with Etcd.connect(endpoint, self._access) as etcd:
                    await self._serve(etcd)
            except EtcdError as error:
                if isinstance(error, Denied | WrongSecret) and not self.ready.is_set():
                    raise UserError(f"etcd at {endpoint}: {error}") from None
                if isinstance(error, Compacted):
                    self.mirror.revision = 0
                if self.fault is None or attempt <= len(endpoints):
                    log.warning("etcd at %s: %s; routing from what is known", endpoint, error)
                self.fault, self._state.cut_off = str(error), True
            if attempt % len(endpoints) == 0:
                self.ready.set()
                await asyncio.sleep(RETRY_SECONDS)

    async def flush(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                while self.publisher.backlog and not self._state.cut_off:
                    await asyncio.sleep(0.01)

    async def _serve(self, etcd: Etcd) -> None:
        claim = await etcd.claim(self._root + SECRET_KEY.encode(), self._secret_check)
        if claim.value != self._secret_check:
            raise WrongSecret("KVHOME_SECRET is not the one that this cluster was started with")
        same_history = claim.created_revision == self._created_revision
        if self.publisher.dropped or not (
            same_history and 0 < self.mirror.revision <= claim.revision
        ):
            self.publisher.dropped = False
            await self.mirror.load(etcd, claim.revision)
            self._created_revision = claim.created_revision

        lease = await etcd.grant(REPLICA_LEASE_SECONDS)
        self._state.write(self._state.own_replica(), time.time())
        if self.ready.is_set():
            log.info("etcd is back")
        self.fault, self._state.cut_off = None, self.publisher.paused
        self.ready.set()
        try:
            await race(
                self.mirror.follow(etcd),
                self.publisher.run(etcd, lease),
                self._heartbeat(etcd, lease),
                self._upkeep(etcd),
                self._forget_nodes(etcd),
            )
        except asyncio.CancelledError:
            with suppress(EtcdError):  # leave at once, so that no drain waits for us
                await etcd.revoke(lease)
            raise

    async def _heartbeat(self, etcd: Etcd, lease: int) -> None:
        """Also how a frozen member is noticed, since its watch only falls silent."""
        while self.publisher.backlog or not self.publisher.dropped:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await etcd.renew(lease)

    async def _forget_nodes(self, etcd: Etcd) -> None:
        """Each pod has a new name, so the records of those long gone would pile up."""
        while True:
            await asyncio.sleep(UPKEEP_SECONDS)
            for name, node in list(self._state.node_states.items()):
                if 0 < node.left_at < time.time() - KEEP_SECONDS and name not in self._state.nodes:
                    await etcd.delete_if(self._root + key_of(node).encode(), encode(node))

    async def _upkeep(self, etcd: Etcd) -> None:
        """Compaction affects all of an etcd's users, so we compact only if we are the only one."""
        last_revision = 0
        while True:
            try:
                space = await etcd.space()
            except Denied:  # from 3.6, only the root role may ask
                await asyncio.Event().wait()
            alone = await etcd.holds_only(NAMESPACE)
            if alone and last_revision:
                with suppress(Compacted, Denied):  # another replica was first, or we may not
                    await etcd.compact(last_revision)
            last_revision = space.revision
            short = space.used_bytes > space.quota_bytes * MAX_QUOTA_SHARE
            if short and not self.publisher.paused:
                log.error("etcd is half full, so sessions are no longer written: compact it")
            self.publisher.pause(short)
            self._state.cut_off = short
            await asyncio.sleep(UPKEEP_SECONDS)
