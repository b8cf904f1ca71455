"""Reports, bills and charts over the whole cluster, merged from what each replica remembers."""

from itertools import chain

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from kvhome.admin.memory import Memory, Question
from kvhome.admin.pacing import pace
from kvhome.admin.peers import Inquiry, Peers
from kvhome.admin.query import as_json, choices_in, selection_in
from kvhome.insight import events, series
from kvhome.insight.bill import By, Lines
from kvhome.insight.selection import Selection, clock_time
from kvhome.insight.session_totals import RANKED_SESSIONS, Rank, SessionTotals, by_session
from kvhome.insight.totals import Totals
from kvhome.insight.views import report
from kvhome.plumbing import clock

# What counts as now, for the fleet's status. It is rounded up to whole minutes.
RECENT_SECONDS = 60


class Timeline(Struct):
    since: float
    until: float
    step_seconds: int
    points: list[series.Point]
    events: list[events.Event]
    gaps: list[str]


class InsightApi:
    def __init__(self, memory: Memory, peers: Peers) -> None:
        self._memory, self._peers = memory, peers

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/v1/report", self._report),
            web.get("/api/v1/bill", self._bill),
            web.get("/api/v1/timeline", self._timeline),
        ]

    async def recent(self) -> tuple[Totals, list[series.Point]]:
        """The last minute or two."""
        inquiry, since = Inquiry(self._memory, self._peers), clock.now() - RECENT_SECONDS
        totals, _ = await _sum(inquiry, Question(selection=Selection(since)))
        timeline = await _chart(inquiry, "15m")
        return totals, [point for point in timeline.points if point.at >= since]

    async def _report(self, request: web.Request) -> web.Response:
        inquiry, selection = Inquiry(self._memory, self._peers), selection_in(request)
        question = Question(selection=selection, rank=choices_in(request, "rank", Rank)[0])
        sessions = await _rank(inquiry, question)
        totals, has_prices = await _sum(inquiry, question)
        view = report(totals, sessions, has_prices)
        view.silent_replicas, view.gaps = inquiry.silent, inquiry.gaps(selection.since)
        return as_json(view)

    async def _bill(self, request: web.Request) -> web.Response:
        inquiry, selection = Inquiry(self._memory, self._peers), selection_in(request)
        lines = Lines(by := choices_in(request, "by", By))
        parts = await inquiry.ask(Memory.bill, Question(selection=selection, by=by))
        await pace(chain(*(part.lines.sums.items() for part in parts)), lambda e: lines.add(*e))
        bill = lines.bill(any(part.has_prices for part in parts))
        bill.silent_replicas, bill.gaps = inquiry.silent, inquiry.gaps(selection.since)
        if (kept_since := min(part.kept_since for part in parts)) > (selection.since or 0):
            before = f"The replicas remember nothing before {clock_time(kept_since)}"
            bill.gaps.append(f"{before}. Turn logs have what came earlier.")
        return as_json(bill)

    async def _timeline(self, request: web.Request) -> web.Response:
        window = choices_in(request, "window", series.Window)[0]
        return as_json(await _chart(Inquiry(self._memory, self._peers), window))


async def _sum(inquiry: Inquiry, question: Question) -> tuple[Totals, bool]:
    own, *others = parts = await inquiry.ask(Memory.sums, question)
    await pace(others, lambda part: own.totals.add(part.totals))
    return own.totals, any(part.has_prices for part in parts)


async def _rank(inquiry: Inquiry, question: Question) -> list[SessionTotals]:
    tops = await inquiry.ask(Memory.top_sessions, question)
    ranked = by_session(chain(*tops), question.rank)
    if len(tops) > 1 and any(len(top) == RANKED_SESSIONS for top in tops):
        # One replica's top session may have turns on another that did not list it.
        ids = [each.session for each in ranked[: 2 * RANKED_SESSIONS]]
        parts = await inquiry.ask(Memory.sessions, replace(question, sessions=ids))
        ranked = by_session(chain(*parts), question.rank)
    return ranked[:RANKED_SESSIONS]


async def _chart(inquiry: Inquiry, window: series.Window) -> Timeline:
    parts, now = await inquiry.ask(Memory.timeline, Question(window=window)), clock.now()
    step_seconds, steps = series.SCALES[window]
    since = now - steps * step_seconds
    points = series.merge((part.steps for part in parts), window, now)
    happened = events.merge(part.events for part in parts)[-events.MAX_EVENTS :]
    return Timeline(since, now, step_seconds, points, happened, inquiry.gaps(since))
