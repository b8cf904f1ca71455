"""One running router: its parts put together, started and stopped."""

import asyncio
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from prometheus_client import CollectorRegistry, ProcessCollector

from kvhome.address import Address, listen
from kvhome.admission import Admission, Limits
from kvhome.carry import Carrier
from kvhome.cluster.link import Link
from kvhome.cluster.roster import Roster
from kvhome.cluster.sharing import share
from kvhome.cluster.workers import Workers
from kvhome.edge.admin import AdminEdge
from kvhome.edge.insights import Insights, load_prices
from kvhome.edge.metrics import StateMetrics
from kvhome.edge.peers import Peers
from kvhome.edge.replica_metrics import ReplicaMetrics
from kvhome.engines.attempts import Failover
from kvhome.engines.client import Engines
from kvhome.engines.health import HealthChecks
from kvhome.engines.suspects import Suspects
from kvhome.engines.watchdog import Watchdog
from kvhome.errors import needing_extra
from kvhome.insight.settled import Settled
from kvhome.intake import Intake
from kvhome.listeners import listening
from kvhome.logs import log_turn
from kvhome.placement.decision import Placer
from kvhome.placement.state import SharedState
from kvhome.prompt.client_id import session_hash
from kvhome.prompt.fingerprint import Key
from kvhome.reload import Reloader
from kvhome.settings import Settings
from kvhome.tasks import Loops
from kvhome.tenants import Tenants
from kvhome.turn import Router

TIDY_SECONDS = 0.5


@asynccontextmanager
async def running(
    settings: Settings, reread: Callable[[], Settings] | None = None
) -> AsyncIterator["Replica"]:
    """Listens once it knows the fleet and has loaded the mirror, or found etcd down."""
    settings.check()
    async with AsyncExitStack() as stack:
        replica = Replica(settings, reread or (lambda: settings), stack)
        await replica.join_cluster()
        await replica.find_fleet()
        await replica.open_admin_port()
        listeners = await stack.enter_async_context(listening(replica.router, settings))
        replica.http, replica.grpc, replica.picker = listeners
        yield replica


class Replica:
    http: Address
    grpc: Address
    picker: Address | None
    admin: Address

    def __init__(
        self, settings: Settings, reread: Callable[[], Settings], stack: AsyncExitStack
    ) -> None:
        self._settings, self._stack = settings, stack
        self._key = Key().within(settings.secret or secrets.token_hex())
        self.state = state = SharedState(secrets.token_hex(4))
        access = settings.etcd_access()
        self.link = Link(state, access, settings.cluster, self._key) if access else None
        self.roster = Roster(state)
        self.router = self._build_router()
        self.reloader = Reloader(settings, reread, self._apply)

        self.registry, metrics = CollectorRegistry(), ReplicaMetrics(self.router, self.reloader)
        self._discovery = None
        if service := settings.kubernetes_service:
            with needing_extra("kubernetes", "--kubernetes-service"):
                from kvhome.cluster.kubernetes import Discovery
            self._discovery = discovery = Discovery(service, self.roster, settings.pool_port)
            meaning = "1 while the watch of EndpointSlices is current."
            metrics.add_gauge("kubernetes_up", meaning, lambda: discovery.fault is None)
        self.registry.register(metrics)
        self.registry.register(StateMetrics(state, self.link))
        ProcessCollector(registry=self.registry)
        peers = Peers(state, settings.admin_token, settings.peer_context())
        self.insights = Insights(state, peers, self.registry, self._hashes_of, settings.turn_log)
        self.loops = Loops()
        stack.push_async_callback(self.loops.stop)

    async def join_cluster(self) -> None:
        self._settings.members()  # a bad one should not have to wait for etcd
        if link := self.link:
            self.loops.start(link.run())
            await self.loops.beside(link.ready.wait())
            self._stack.push_async_callback(link.flush)

    async def find_fleet(self) -> None:
        """After the mirror, so that each node starts from the cluster's record of it."""
        settings, router = self._settings, self.router
        self._apply(settings)
        if discovery := self._discovery:
            self.loops.start(discovery.run())
            await self.loops.beside(discovery.ready.wait())
        if self.link:
            workers = Workers(self.state, self.roster, settings.workers)
            workers.refresh(time.monotonic())
            self.loops.start(workers.run())
            self.loops.start(share(router.placer))

        health = router.failover.health
        for part in (health, router.watchdog, router.carrier, self.insights, self.reloader):
            self.loops.start(part.run())
        self.loops.start(self._tidy())
        await self.loops.beside(health.first_round())

    async def open_admin_port(self) -> None:
        settings, routes = self._settings, self.insights.routes()
        edge = AdminEdge(self.router.placer, self.link, self.registry, routes, settings)
        self._stack.push_async_callback(edge.runner.cleanup)
        tls = settings.server_context()
        self.admin = await listen(edge.runner, Address.parse(settings.admin_listen), tls)
        host = socket.gethostname() if self.admin.host in ("0.0.0.0", "::") else self.admin.host
        advertised = Address(settings.advertise_host or host, self.admin.port)
        own = self.state.own_replica()
        own.admin_url = f"{'https' if tls else 'http'}://{advertised}"
        self.state.write(own, time.time())

    def _build_router(self) -> Router:
        settings, state = self._settings, self.state
        engines = Engines(settings.engine_key, settings.client_context())
        intake = Intake(settings.session_header)
        self._stack.push_async_callback(engines.close)
        self._stack.callback(intake.close)
        pool = settings.pool_client(engines)
        placer, health = Placer(state, pool is not None), HealthChecks(engines, state, self.roster)
        watchdog = Watchdog(health, settings.first_token_seconds, settings.idle_seconds)
        body_bytes = settings.body_memory_mb * 2**20
        limits = Limits(settings.max_requests, body_bytes, settings.max_wait_seconds)
        return Router(
            admission=Admission(self._tenants(settings), limits, placer, watchdog),
            intake=intake,
            placer=placer,
            engines=engines,
            failover=Failover(health, Suspects(state)),
            watchdog=watchdog,
            carrier=Carrier(state, pool, settings.carry_memory_mb * 2**20),
            on_settled=self._settled,
        )

    def _tenants(self, fresh: Settings) -> Tenants:
        first = self._settings
        return Tenants(self._key, fresh.tenants, first.tenant_header, first.engine_key)

    def _apply(self, fresh: Settings) -> None:
        members, tenants = fresh.members(), self._tenants(fresh)
        self.insights.prices = load_prices(fresh.prices) if fresh.prices else None
        self.router.admission.tenants = tenants
        self.roster.offer("settings", members)

    def _settled(self, settled: Settled) -> None:
        log_turn(settled)
        self.insights.record(settled)

    def _hashes_of(self, client_id: str) -> list[int]:
        return [session_hash(client_id, each.key) for each in self.router.admission.tenants.known()]

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_SECONDS)
            self.state.expire(time.time())
            self.router.failover.suspects.review(time.time())
