"""Takes each ended request, keeps time for what is remembered of them, and serves it."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from kvhome.admin.insight_api import InsightApi
from kvhome.admin.memory import Memory
from kvhome.admin.peers import Peers, answering
from kvhome.admin.session_api import SessionApi
from kvhome.admin.tenant_metrics import TenantMetrics
from kvhome.admin.turn_log import TurnLog
from kvhome.admin.turn_metrics import TurnMetrics
from kvhome.insight.prices import Prices
from kvhome.insight.record import TurnRecord
from kvhome.insight.recorder import Recorder
from kvhome.plumbing import clock
from kvhome.plumbing.tasks import race
from kvhome.request.router import Router
from kvhome.scheduling.request import Request

log = logging.getLogger(__name__)

LOGGED = "session", "node", "prefill_node", "reason", "outcome"
_logged = attrgetter(*LOGGED)
# Turns are logged and counted a few at a time, which takes less CPU, since the code is then in the
# processor's caches. A full batch takes about a millisecond.
BATCH_TURNS, BATCH_SECONDS = 32, 0.05
STATIC = Path(__file__).parent / "static"
# A node that has left the fleet keeps its figures for this long at least, to be scraped.
FORGET_SECONDS = 300
# How often the queue's length and the nodes' states are noted.
LOOK_SECONDS = 1


class Insights:
    def __init__(
        self,
        router: Router,
        peers: Peers,
        registry: CollectorRegistry,
        session_hashes: Callable[[str], list[int]],
        turn_log: Path | None,
    ) -> None:
        self._router, self._state = router, router.scheduler.state
        self._recorder = Recorder(self._state)
        self.memory = Memory(self._state, session_hashes)
        self.api, self._sessions = InsightApi(self.memory, peers), SessionApi(self.memory, peers)
        self._metrics = TurnMetrics()
        registry.register(self._metrics)
        registry.register(TenantMetrics(self.memory.periods))
        meaning = "Turns that the turn log could not take."
        dropped = Counter("kvhome_turn_log_dropped", meaning, registry=registry)
        self._log = TurnLog(turn_log, dropped) if turn_log else None
        # Those not yet logged or counted, each with what the log says of its request.
        self._ended: deque[tuple[TurnRecord, dict[str, object]]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def prices(self) -> Prices | None:
        return self.memory.prices

    @prices.setter
    def prices(self, prices: Prices | None) -> None:
        self.memory.prices = prices

    def record(self, request: Request) -> None:
        if not self._ended:
            self._timer = asyncio.get_running_loop().call_later(BATCH_SECONDS, self.catch_up)
        turn = self._recorder.record(request.attempts[-1], clock.now())
        self._ended.append((turn, request.log_facts()))
        if len(self._ended) >= BATCH_TURNS:
            self.catch_up()

    def catch_up(self) -> None:
        """Logs and counts the turns that have ended. It comes before any reading of the counts."""
        if self._timer:
            self._timer.cancel()
        while self._ended:
            turn, facts = self._ended.popleft()
            facts.update(zip(LOGGED, _logged(turn), strict=True))
            facts["seconds"] = round(turn.total_seconds, 3)
            if turn.wait_reason:
                facts["wait_reason"] = turn.wait_reason
                facts["wait_seconds"] = round(turn.wait_seconds, 3)
            log.info("turn failed" if turn.failed else "turn", extra={"facts": facts})
            self.keep(turn)

    def keep(self, turn: TurnRecord) -> None:
        if prices := self.memory.prices:
            turn = prices.priced(turn)
        self.memory.add(turn)
        self._metrics.observe(turn)
        if self._log:
            self._log.add(turn)

    def routes(self) -> list[web.AbstractRouteDef]:
        page = web.get("/", _dashboard), web.static("/static", STATIC)
        return [*page, *self.api.routes(), *self._sessions.routes(), *answering(self.memory)]

    async def run(self) -> None:
        await race(self._look(), self._forget_nodes(), *([self._log.run()] if self._log else []))

    async def _look(self) -> None:
        memory, router, refused_before = self.memory, self._router, 0
        self._measure_caches()
        while True:
            step, refusals = memory.series.open, router.refusals_by_status.items()
            refused = sum(count for status, count in refusals if status == 429 or status >= 500)
            step.refused, refused_before = step.refused + refused - refused_before, refused
            step.waiting = max(step.waiting, len(router.scheduler.queue.waits))
            memory.events.look(now := clock.now())
            memory.periods.advance(now)
            if memory.series.advance(now):
                self._measure_caches()
            await asyncio.sleep(LOOK_SECONDS - clock.now() % LOOK_SECONDS)

    def _measure_caches(self) -> None:
        nodes = self._state.nodes.values()
        used = [node.cache.working_set.tokens for node in nodes]
        capacity = sum(node.cache.capacity.tokens for node in nodes if node.takes_sessions)
        step = self.memory.series.open
        step.working_set_tokens = sum(used)
        step.capacity_tokens = round(capacity) if capacity < math.inf else 0

    async def _forget_nodes(self) -> None:
        """Pods come and go, and each would otherwise leave its series behind."""
        while True:
            gone = self._metrics.nodes.keys() - self._state.nodes.keys()
            await asyncio.sleep(FORGET_SECONDS)
            for node in gone - self._state.nodes.keys():
                for keeper in (self.memory.periods, self._metrics, self._recorder):
                    keeper.forget(node)


async def _dashboard(request: web.Request) -> web.FileResponse:
    return web.FileResponse(STATIC / "index.html")
