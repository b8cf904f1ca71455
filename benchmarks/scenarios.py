"""One router in one situation, in front of simulated engines of its own."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, quantiles

from msgspec.structs import replace

from benchmarks.entrants import SESSION_ID, Entrant
from benchmarks.routers import Router
from harness.processes import until
from kvhome_loadtest.live.apis import CHAT
from kvhome_loadtest.live.endpoints import Access, connect
from kvhome_loadtest.live.player import Client, Player
from kvhome_loadtest.workloads.agent import Agents
from kvhome_loadtest.workloads.session import Session, Shape
from kvhome_workers.simulated.pool import SharedPool
from kvhome_workers.simulated.server import SimulatedEngine
from kvhome_workers.simulated.settings import EngineSettings

ENGINES, SESSIONS = 4, 20
CONTEXT_TOKENS = 32_000
# Long pauses are cut, but none is sped up, since smg's mesh needs a few seconds to gossip.
MAX_PAUSE_SECONDS = 6
ARRIVAL_SECONDS = 0.4
# For a mesh to form before the load, and for each replica to rejoin before the next one stops.
SETTLE_SECONDS = 5


@dataclass(frozen=True)
class Scenario:
    title: str
    replicas: int
    turns: int = 8
    shared_system: bool = False
    restart: bool = False
    drain: bool = False


SCENARIOS = {
    "one": Scenario("One replica", 1),
    "three": Scenario("Three replicas", 3),
    "shared": Scenario("Shared system prompt", 1, shared_system=True),
    "restart": Scenario("Rolling restart", 3, turns=13, restart=True),
    "drain": Scenario("Drain, with a pool", 3, drain=True),
}


@dataclass(frozen=True)
class Outcome:
    hit_rate: float
    local_hit_rate: float
    ideal_hit_rate: float
    mean_seconds: float
    p95_seconds: float
    # The busiest engine's requests over the mean.
    skew: float
    errors: list[str]
    # The p95 of how late requests were sent, which shows whether the machine kept up.
    late_seconds: float
    # Why the scenario did not happen as planned, as on an overloaded machine.
    flaw: str


class Trial(AsyncExitStack):
    def __init__(self, entrant: Entrant, scenario: Scenario) -> None:
        super().__init__()
        self.entrant, self.scenario, self.flaw = entrant, scenario, ""

    async def start(self, etcd: str) -> None:
        enter, scenario, access = self.enter_async_context, self.scenario, Access(CHAT)
        pool = SharedPool() if scenario.drain else None
        self.engines = [
            await enter(SimulatedEngine(EngineSettings(), pool)) for _ in range(ENGINES)
        ]
        urls = [engine.url for engine in self.engines]
        routers = self.entrant.replicas(scenario.replicas, urls, etcd, scenario.drain)
        self.routers: Sequence[Router] = [await enter(router) for router in routers]
        endpoints = [await enter(connect(router.url, access)) for router in routers]
        self.player = Player(endpoints, Client(access, "sim", self.entrant.id_header or SESSION_ID))

    async def play(self, seed: int) -> Outcome:
        await asyncio.sleep(SETTLE_SECONDS)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.player.play(self._sessions(seed), SESSIONS))
            await until(lambda: len(self.player.results) >= SESSIONS * 2, seconds=300)
            if self.scenario.restart:
                await self._restart()
            if self.scenario.drain:
                await self._drain()
        return self._outcome()

    def _sessions(self, seed: int) -> list[Session]:
        agents = Agents(seed, self.scenario.turns, CONTEXT_TOKENS, self.scenario.shared_system)
        shape = Shape(max_pause_seconds=MAX_PAUSE_SECONDS, ids=bool(self.entrant.id_header))
        return [
            replace(session, start_seconds=number * ARRIVAL_SECONDS)
            for number, session in enumerate(islice(shape.apply(agents), SESSIONS))
        ]

    async def _restart(self) -> None:
        """As a balancer would, it sends a replica nothing from before SIGTERM until it is ready."""
        endpoints = self.player.endpoints
        for router, endpoint in zip(self.routers, endpoints, strict=True):
            self.player.endpoints = [each for each in endpoints if each is not endpoint]
            await asyncio.sleep(1)
            await router.restart()
            self.player.endpoints = endpoints
            if self._ended():
                self.flaw = "the load ended before the restart"
                return
            await asyncio.sleep(SETTLE_SECONDS)

    async def _drain(self) -> None:
        """Takes out the busiest engine, and checks that it then gets no more requests."""
        counters = [engine.ranks[0].model.counters for engine in self.engines]
        busiest = max(range(ENGINES), key=lambda index: counters[index].finished_requests)
        for router in self.routers:
            await router.remove(self.engines[busiest].url)
        await asyncio.sleep(MAX_PAUSE_SECONDS * 2)
        before = counters[busiest].prompt_tokens
        await until(self._ended, seconds=300)
        if counters[busiest].prompt_tokens > before:
            self.flaw = "the engine still got requests"

    def _ended(self) -> bool:
        return len(self.player.results) == SESSIONS * self.scenario.turns

    def _outcome(self) -> Outcome:
        counters = [engine.ranks[0].model.counters for engine in self.engines]
        results = [result for result in self.player.results if not result.error]
        waits = [result.first_token_seconds or 0.0 for result in results]
        tokens = sum(each.prompt_tokens for each in counters)
        requests = [each.finished_requests for each in counters]
        return Outcome(
            hit_rate=sum(each.local_tokens + each.pool_tokens for each in counters) / tokens,
            local_hit_rate=sum(each.local_tokens for each in counters) / tokens,
            ideal_hit_rate=sum(result.ideal_tokens for result in results) / tokens,
            mean_seconds=fmean(waits),
            p95_seconds=quantiles(waits, n=20)[-1],
            skew=max(requests) / fmean(requests),
            errors=[result.error for result in self.player.results if result.error],
            late_seconds=quantiles([result.late_seconds for result in results], n=20)[-1],
            flaw=self.flaw,
        )
