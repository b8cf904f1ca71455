"""What one replica remembers of the turns that it served, in a bounded space."""

from collections import OrderedDict
from collections.abc import Iterable
from heapq import nlargest
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import asdict, astuple

from kvhome.insight.names import Variety
from kvhome.insight.record import TurnRecord
from kvhome.insight.tally import Tally
from kvhome.insight.totals import SessionTotals, Totals, client_name

# These come to about 25 MB.
MAX_TURNS = 50_000
MAX_SESSIONS = 10_000
MAX_TURNS_OF_SESSION = 500
MAX_CLIENTS = 100


class _Packed(TurnRecord, frozen=True, array_like=True):
    """Stored without its fields' names."""


class _Kept(NamedTuple):
    totals: SessionTotals
    # Encoded, which takes half the memory and gives the garbage collector nothing to visit.
    turns: list[bytes]


class History:
    """The session that has been idle longest goes first. `totals` forget nothing."""

    def __init__(self) -> None:
        self.totals = Totals()
        self._sessions: OrderedDict[str, _Kept] = OrderedDict()
        self._turns = 0
        self._clients = Variety(MAX_CLIENTS)

    def add(self, turn: TurnRecord) -> None:
        tally = Tally.of(turn)
        self.totals.count(turn, tally, self._clients.of(client_name(turn), admit=not turn.failed))

        if not turn.session:
            return
        kept = self._sessions.pop(turn.session, None)
        kept = kept or _Kept(SessionTotals(session=turn.session), [])
        self._sessions[turn.session] = kept
        kept.totals.add(SessionTotals.of(turn, tally))
        kept.turns.append(msgpack.encode(astuple(turn)))
        if len(kept.turns) > MAX_TURNS_OF_SESSION:
            del kept.turns[0]
        else:
            self._turns += 1
        while self._turns > MAX_TURNS or len(self._sessions) > MAX_SESSIONS:
            self._turns -= len(self._sessions.popitem(last=False)[1].turns)

    def worst(self, most: int) -> list[SessionTotals]:
        sessions = (kept.totals for kept in self._sessions.values())
        return nlargest(most, sessions, key=lambda each: each.rank)

    def sessions(self, ids: Iterable[str]) -> list[SessionTotals]:
        return [self._sessions[id].totals for id in ids if id in self._sessions]

    def turns(self, session: str) -> list[TurnRecord]:
        kept = self._sessions.get(session)
        packed = (msgpack.decode(turn, type=_Packed) for turn in (kept.turns if kept else ()))
        return [TurnRecord(**asdict(turn)) for turn in packed]
