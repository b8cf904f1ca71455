"""Takes each ended turn, and serves what is known of them."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from prometheus_client import CollectorRegistry

from kvhome.admin.insight_api import InsightApi
from kvhome.admin.peers import Peers
from kvhome.admin.turn_log import TurnLog
from kvhome.admin.turn_metrics import TurnMetrics
from kvhome.insight.history import History
from kvhome.insight.prices import Prices
from kvhome.insight.recorder import Recorder
from kvhome.placement.state import FleetState
from kvhome.plumbing import clock
from kvhome.plumbing.tasks import race
from kvhome.scheduling.request import Request

log = logging.getLogger(__name__)

LOGGED = "session", "node", "prefill_node", "reason", "outcome"
STATIC = Path(__file__).parent / "static"
# A node that has left the fleet keeps its figures for this long at least, to be scraped.
FORGET_SECONDS = 300


class Insights:
    def __init__(
        self,
        state: FleetState,
        peers: Peers,
        registry: CollectorRegistry,
        session_hashes: Callable[[str], list[int]],
        turn_log: Path | None,
    ) -> None:
        self.prices: Prices | None = None
        self._state, self._recorder, self._history = state, Recorder(state), History()
        self._api = InsightApi(self._history, peers, session_hashes)
        self._metrics = TurnMetrics(registry)
        self._log = TurnLog(turn_log, self._metrics.dropped) if turn_log else None

    def record(self, request: Request) -> None:
        for attempt in request.attempts:
            self._metrics.attempts.labels(attempt.node.name, attempt.outcome.value).inc()
        turn = self._recorder.record(attempt, clock.now())
        facts = request.log_facts() | {name: getattr(turn, name) for name in LOGGED}
        facts["seconds"] = round(turn.total_seconds, 3)
        log.info("turn failed" if turn.failed else "turn", extra={"facts": facts})
        if self.prices:
            turn = self.prices.priced(turn)
        self._history.add(turn)
        self._metrics.observe(turn)
        if self._log:
            self._log.add(turn)

    def routes(self) -> list[web.AbstractRouteDef]:
        return [web.get("/", _dashboard), web.static("/static", STATIC), *self._api.routes()]

    async def run(self) -> None:
        await race(self._forget_nodes(), *([self._log.run()] if self._log else []))

    async def _forget_nodes(self) -> None:
        """Pods come and go, and each would otherwise leave its series behind."""
        totals, nodes = self._history.totals, self._state.nodes
        while True:
            gone = totals.nodes.keys() - nodes.keys()
            await asyncio.sleep(FORGET_SECONDS)
            for node in gone - nodes.keys():
                for keeper in (totals, self._metrics, self._recorder):
                    keeper.forget(node)


async def _dashboard(request: web.Request) -> web.FileResponse:
    return web.FileResponse(STATIC / "index.html")
