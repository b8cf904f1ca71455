"""Finds sessions and single requests, on whichever replicas served them."""

from collections.abc import Iterable
from itertools import chain

from aiohttp import web

from kvhome.admin.memory import MAX_MATCHES, Memory, Question
from kvhome.admin.pacing import paced
from kvhome.admin.peers import Inquiry, Peers
from kvhome.admin.query import as_json, id_in
from kvhome.errors import Refusal
from kvhome.insight.record import TurnRecord
from kvhome.insight.session_totals import SessionTotals, by_session
from kvhome.insight.session_views import Matches, session_row, session_view, turn_view, turn_views

MAX_SUB_AGENTS = 500


class SessionApi:
    def __init__(self, memory: Memory, peers: Peers) -> None:
        self._memory, self._peers = memory, peers

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/v1/search", self._search),
            web.get("/api/v1/session", self._session),
            web.get("/api/v1/request", self._request),
        ]

    async def _search(self, request: web.Request) -> web.Response:
        inquiry = Inquiry(self._memory, self._peers)
        return _matches(inquiry, *await _find(inquiry, id_in(request)))

    async def _request(self, request: web.Request) -> web.Response:
        inquiry = Inquiry(self._memory, self._peers)
        return _matches(inquiry, [], await _requests(inquiry, id_in(request)))

    async def _session(self, request: web.Request) -> web.Response:
        inquiry = Inquiry(self._memory, self._peers)
        found, _ = await _find(inquiry, id_in(request))
        if not found:
            missing = "".join(f". {gap.rstrip('.')}" for gap in inquiry.gaps(None))
            raise Refusal(404, f"no replica remembers a session with that id{missing}")
        if len(found) > 1:
            each = ", ".join(f"{one.session} ({one.tenant or one.client})" for one in found)
            shared = len({one.tenant for one in found}) > 1
            why = "several tenants use that id" if shared else "several sessions match that id"
            raise Refusal(409, f"{why}; ask for one of {each}")
        [session] = found
        turns = chain(*await inquiry.ask(Memory.turns, Question(id=session.session)))
        sub_agents = await _descendants(inquiry, session.session)
        views = await paced(turn_views(turns))
        view = session_view(session, views, sub_agents)
        view.silent_replicas = inquiry.silent
        view.gaps += inquiry.gaps(session.first_at)
        if len(sub_agents) == MAX_SUB_AGENTS:
            view.gaps.append(f"Only {MAX_SUB_AGENTS} of its sub-agents are counted.")
        return as_json(view)


async def _find(inquiry: Inquiry, id: str) -> tuple[list[SessionTotals], list[TurnRecord]]:
    """The id is taken for a session's, then for a request's, and then for the start of a hash."""
    requests: list[TurnRecord] = []
    ids = set(chain(*await inquiry.ask(Memory.named_sessions, Question(id=id))))
    if not ids:
        requests = await _requests(inquiry, id)
        ids = {turn.session for turn in requests}
    if not ids:
        ids = set(chain(*await inquiry.ask(Memory.sessions_starting, Question(id=id))))
    return (await _sessions(inquiry, ids))[:MAX_MATCHES], requests


async def _requests(inquiry: Inquiry, id: str) -> list[TurnRecord]:
    turns = chain(*await inquiry.ask(Memory.requests, Question(id=id)))
    return sorted(turns, key=lambda turn: turn.started_at)[-MAX_MATCHES:]


async def _sessions(inquiry: Inquiry, ids: Iterable[str]) -> list[SessionTotals]:
    if not (question := Question(sessions=sorted(ids))).sessions:
        return []
    return by_session(chain(*await inquiry.ask(Memory.sessions, question)), "cost")


async def _descendants(inquiry: Inquiry, session: str) -> list[SessionTotals]:
    family, newest = [session], [session]
    while newest and len(family) <= MAX_SUB_AGENTS:
        children = chain(*await inquiry.ask(Memory.children, Question(sessions=newest)))
        newest = sorted(set(children).difference(family))
        family += newest
    return await _sessions(inquiry, family[1 : MAX_SUB_AGENTS + 1])


def _matches(
    inquiry: Inquiry, sessions: list[SessionTotals], requests: list[TurnRecord]
) -> web.Response:
    return as_json(
        Matches(
            sessions=[session_row(each) for each in sessions],
            requests=[turn_view(each) for each in requests],
            silent_replicas=inquiry.silent,
            gaps=inquiry.gaps(None),
        )
    )
