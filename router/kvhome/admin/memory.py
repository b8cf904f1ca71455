"""What this replica remembers of its requests, and the questions that it answers from that."""

import re
from collections.abc import Callable
from heapq import nlargest
from itertools import chain

from msgspec import Struct

from kvhome.admin.pacing import pace, paced
from kvhome.insight.accounts import BoundedAccounts
from kvhome.insight.bill import By, Lines
from kvhome.insight.events import Event, Events
from kvhome.insight.history import History
from kvhome.insight.periods import Period, Periods
from kvhome.insight.prices import Prices
from kvhome.insight.record import TurnRecord
from kvhome.insight.selection import Selection
from kvhome.insight.series import SCALES, Series, Step, Window
from kvhome.insight.session_totals import RANKED_SESSIONS, RANKS, Rank, SessionTotals
from kvhome.insight.totals import Totals
from kvhome.placement.state import FleetState
from kvhome.plumbing import clock

# One for each of the dashboard's windows, and one for a command.
CACHED_SUMS = 4
MAX_MATCHES = 50
# Fewer digits would match too many sessions to be of use.
HASH_START = re.compile("[0-9a-f]{4,15}")


class Question(Struct, kw_only=True):
    """What one replica asks of another. Each question reads only the fields that it needs."""

    selection: Selection = Selection()
    rank: Rank = "reread"
    by: list[By] = []
    window: Window = "15m"
    id: str = ""
    sessions: list[str] = []


class Sums(Struct):
    totals: Totals
    has_prices: bool


class BillPart(Struct):
    lines: Lines
    has_prices: bool
    kept_since: float


class TimelinePart(Struct):
    steps: list[Step]
    events: list[Event]


class Memory:
    def __init__(self, state: FleetState, session_hashes: Callable[[str], list[int]]) -> None:
        now = clock.now()
        self.prices: Prices | None = None
        self.periods, self.series, self.events = Periods(now), Series(now), Events(state, now)
        self._history, self._accounts = History(), BoundedAccounts()
        self._session_hashes = session_hashes
        # A dashboard asks for the same periods until the next minute closes.
        self._cached: dict[tuple[float, ...], Period] = {}

    def add(self, turn: TurnRecord) -> None:
        self.periods.open.count(turn, self._accounts.of(turn))
        self.series.open.count(turn)
        self._history.add(turn)

    async def sums(self, question: Question) -> Sums:
        selection, totals = question.selection, Totals()
        if selection.since is None and selection.until is None:
            totals.add(self.periods.closed)
            totals.add(self.periods.open)
        elif periods := self.periods.between(*selection.span):
            totals = await self._sum(periods[:-1])
            await pace(periods[-1:], lambda period: totals.add(period.totals()))
        if selection.names_someone:  # a node's sums are not kept by tenant or model
            named = {each: sums for each, sums in totals.accounts.items() if selection.names(each)}
            totals = Totals(totals.since if named else None, named)
        return Sums(totals, self.prices is not None)

    async def bill(self, question: Question) -> BillPart:
        lines, selection = Lines(question.by), question.selection
        accounts = (
            (period.start, account, sums.all)
            for period in self.periods.between(*selection.span)
            for account, sums in period.totals().accounts.items()
            if selection.names(account)
        )
        await pace(accounts, lambda each: lines.count(*each))
        return BillPart(lines, self.prices is not None, self.periods.kept_since)

    async def timeline(self, question: Question) -> TimelinePart:
        step_seconds, steps = SCALES[question.window]
        since = (now := clock.now()) - step_seconds * steps
        self.events.look(now)
        events = [event for event in self.events.recent if event.at > since]
        return TimelinePart(self.series.steps(question.window), events)

    async def top_sessions(self, question: Question) -> list[SessionTotals]:
        rank = RANKS[question.rank]
        found = filter(None, self._history.selected(question.selection))
        ranked = await paced((rank(each), each.session, each) for each in found)
        return [each for _, _, each in nlargest(RANKED_SESSIONS, ranked)]

    async def sessions(self, question: Question) -> list[SessionTotals]:
        found = await paced(self._history.selected(question.selection, question.sessions))
        return [each for each in found if each]

    async def turns(self, question: Question) -> list[TurnRecord]:
        return self._history.turns(question.id)

    async def children(self, question: Question) -> list[str]:
        return self._history.children(set(question.sessions))

    async def named_sessions(self, question: Question) -> list[str]:
        """By our id, or by the client's own id, which tenants may share."""
        id, hashes = question.id.lower(), self._session_hashes(question.id)
        ids = [id, *(f"{hash:016x}" for hash in hashes)]
        return [each.session for each in self._history.selected(Selection(), ids) if each]

    async def sessions_starting(self, question: Question) -> list[str]:
        start = question.id.lower()
        return (
            self._history.ids_starting(start)[:MAX_MATCHES] if HASH_START.fullmatch(start) else []
        )

    async def requests(self, question: Question) -> list[TurnRecord]:
        found = await paced(self._history.requests(question.id))
        return nlargest(MAX_MATCHES, chain(*filter(None, found)), key=lambda turn: turn.started_at)

    async def _sum(self, periods: list[Period]) -> Totals:
        totals = Totals()
        key = tuple(period.end for period in periods)
        if cached := self._cached.get(key):
            return cached.totals()
        await pace(periods, lambda period: totals.add(period.totals()))
        if len(periods) > 2:
            self._cached[key] = Period.of(periods[0].start, periods[-1].end, totals)
            self._cached = dict(list(self._cached.items())[-CACHED_SUMS:])
        return totals
