"""Reports and sessions over the whole cluster, merged from what each replica remembers."""

from collections.abc import Callable
from itertools import chain

import msgspec
from aiohttp import web

from kvhome.admin.peers import Peers
from kvhome.errors import Refusal
from kvhome.insight.history import History
from kvhome.insight.record import TurnRecord
from kvhome.insight.totals import SessionTotals, Totals, by_session
from kvhome.insight.views import RANKED_SESSIONS, report, session_view


class _Summary(msgspec.Struct):
    totals: Totals
    worst: list[SessionTotals]


class _Session(msgspec.Struct):
    # More than one if several tenants use the client's id.
    totals: list[SessionTotals]
    turns: list[TurnRecord]


class InsightApi:
    def __init__(
        self, history: History, peers: Peers, session_hashes: Callable[[str], list[int]]
    ) -> None:
        self._history, self._peers, self._session_hashes = history, peers, session_hashes

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/v1/report", self._report),
            web.get("/api/v1/session", self._session),
            # What replicas ask each other.
            web.get("/api/v1/local/summary", self._local_summary),
            web.get("/api/v1/local/sessions", self._local_sessions),
            web.get("/api/v1/local/session", self._local_session),
        ]

    async def _report(self, request: web.Request) -> web.Response:
        others, silent = await self._peers.gather("/api/v1/local/summary", _Summary)
        summaries, totals = [self._summary(), *others], Totals()
        for summary in summaries:
            totals.add(summary.totals)
        ranked = by_session(each for summary in summaries for each in summary.worst)
        ranked = ranked[: 2 * RANKED_SESSIONS]
        if any(len(summary.worst) == RANKED_SESSIONS for summary in summaries):
            # One replica's worst session may have turns on another that did not list it.
            ids = [each.session for each in ranked]
            path = f"/api/v1/local/sessions?ids={','.join(ids)}"
            parts, late = await self._peers.gather(path, list[SessionTotals])
            ranked = by_session(chain(self._history.sessions(ids), *parts))
            silent = sorted({*silent, *late})
        return as_json(report(totals, ranked[:RANKED_SESSIONS], silent))

    async def _session(self, request: web.Request) -> web.Response:
        path = f"/api/v1/local/session?{request.rel_url.raw_query_string}"
        others, silent = await self._peers.gather(path, _Session)
        parts = [self._find(request), *others]
        found = by_session(each for part in parts for each in part.totals)
        if not found:
            missing = f", though {', '.join(silent)} did not answer" if silent else ""
            raise Refusal(404, f"no replica remembers a session with that id{missing}")
        if len(found) > 1:
            each = ", ".join(f"{one.session} ({one.tenant})" for one in found)
            raise Refusal(409, f"several tenants use that id; ask for one of {each}")
        turns = [turn for part in parts for turn in part.turns]
        return as_json(session_view(found[0], turns, silent))

    async def _local_summary(self, request: web.Request) -> web.Response:
        return as_json(self._summary())

    async def _local_sessions(self, request: web.Request) -> web.Response:
        return as_json(self._history.sessions(request.query.get("ids", "").split(",")))

    async def _local_session(self, request: web.Request) -> web.Response:
        return as_json(self._find(request))

    def _summary(self) -> _Summary:
        return _Summary(self._history.totals, self._history.worst(RANKED_SESSIONS))

    def _find(self, request: web.Request) -> _Session:
        """By our id or by the client's own."""
        id = request.query.get("id", "").strip()
        ids = {id.lower(), *(f"{hash:016x}" for hash in self._session_hashes(id))}
        turns = [turn for each in ids for turn in self._history.turns(each)]
        return _Session(self._history.sessions(ids), turns)


def as_json(view: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(view), content_type="application/json")
