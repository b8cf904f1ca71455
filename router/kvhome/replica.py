"""One running router: its parts put together, started and stopped."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from kvhome.address import Address, listen
from kvhome.carry import Carrier
from kvhome.cluster.link import Link
from kvhome.edge.admin import AdminEdge
from kvhome.edge.grpc import GrpcEdge
from kvhome.edge.http import HttpEdge
from kvhome.edge.metrics import StateMetrics
from kvhome.engines.client import Engines
from kvhome.engines.health import HealthChecks
from kvhome.placement.decision import Placer
from kvhome.placement.state import SharedState
from kvhome.pools import Pool
from kvhome.pools.lmcache import LMCache
from kvhome.pools.warmup import Warmup
from kvhome.prompt.fingerprint import Key
from kvhome.settings import Settings
from kvhome.tasks import failure_of, in_background, race
from kvhome.turn import Router

EXPIRE_SECONDS = 0.5


@dataclass
class Replica:
    router: Router
    link: Link | None
    http: Address
    grpc: Address
    admin: Address
    # Ends only if one of the background loops fails.
    loops: asyncio.Task[None]


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Replica]:
    """Listens once it knows the fleet and has loaded the mirror, or found etcd down."""
    addresses = settings.listen, settings.grpc_listen, settings.admin_listen
    http_address, grpc_address, admin_address = map(Address.parse, addresses)
    access = settings.etcd_access()
    key = Key().within(settings.secret or secrets.token_hex())
    state = SharedState(secrets.token_hex(4), settings.nodes())
    link = Link(state, access, settings.cluster, key) if access else None

    async with AsyncExitStack() as stack:
        engines = Engines(settings.engine_key)
        stack.push_async_callback(engines.close)
        pools: dict[str, Pool] = {"lmcache": LMCache(engines), "warmup": Warmup(engines)}
        pool = pools.get(settings.pool)
        carrier = Carrier(state, pool, settings.carry_memory_mb * 2**20)
        own_headers = [name.lower() for name in settings.session_header]
        router = Router(Placer(state, pool is not None), engines, carrier, key, own_headers)
        health = HealthChecks(engines, state)

        metrics = CollectorRegistry()
        metrics.register(StateMetrics(state, link))
        ProcessCollector(registry=metrics)

        background = [health.run(), carrier.run(), _expire(state), *([link.run()] if link else [])]
        loops = await stack.enter_async_context(in_background(race(*background)))
        if link:
            await race(link.ready.wait(), failure_of(loops))
            stack.push_async_callback(link.flush)
        await health.check_all()

        admin = web.AppRunner(AdminEdge(state, link, metrics).app, access_log=None)
        stack.push_async_callback(admin.cleanup)
        admin_address = await listen(admin, admin_address)
        own = state.own_replica()
        own.admin_url = f"http://{admin_address}"
        state.write(own, time.time())

        http_edge, grpc_edge = HttpEdge(router), GrpcEdge(router)
        traffic = web.AppRunner(
            http_edge.app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=settings.shutdown_seconds,
        )
        try:
            http_address = await listen(traffic, http_address)
            grpc_address = await grpc_edge.listen(grpc_address)
            yield Replica(router, link, http_address, grpc_address, admin_address, loops)
        finally:
            http_edge.ready = False
            await asyncio.gather(traffic.cleanup(), grpc_edge.stop(settings.shutdown_seconds))


async def _expire(state: SharedState) -> None:
    while True:
        await asyncio.sleep(EXPIRE_SECONDS)
        state.expire(time.time())
