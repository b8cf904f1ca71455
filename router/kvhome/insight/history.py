"""The requests that one replica remembers one by one, in a bounded space."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct, msgpack
from msgspec.structs import asdict, astuple

from kvhome.insight.record import TurnRecord
from kvhome.insight.selection import Selection
from kvhome.insight.session_totals import SessionTotals, count_in

# These come to about 40 MB.
MAX_TURNS = 50_000
MAX_SESSIONS = 10_000
MAX_TURNS_OF_SESSION = 500


class _Packed(TurnRecord, frozen=True, array_like=True):
    """Stored without its fields' names."""


_ENCODER, _unpack = msgpack.Encoder(), msgpack.Decoder(_Packed).decode


class _Kept(Struct, frozen=True):
    totals: SessionTotals
    # Encoded, which takes half the memory and gives the garbage collector nothing to visit.
    turns: list[bytes]


class History:
    """The session that has been idle longest goes first. Requests that are not turns are kept as
    one more session, whose id is empty.

    A search yields once for each session, so that its caller can pause between them.
    """

    def __init__(self) -> None:
        self._sessions: OrderedDict[str, _Kept] = OrderedDict()
        self._turns, self._buffer = 0, bytearray()

    def add(self, turn: TurnRecord) -> None:
        sessions, id = self._sessions, turn.session
        if kept := sessions.get(id):
            sessions.move_to_end(id)
        else:
            kept = sessions[id] = _Kept(SessionTotals(id, turn.started_at), [])
        kept.totals.count(turn)
        turns = kept.turns
        # What `encode` returns keeps the spare room of the buffer that it grew in.
        _ENCODER.encode_into(astuple(turn), self._buffer)
        turns.append(bytes(self._buffer))
        if len(turns) > MAX_TURNS_OF_SESSION:
            del turns[0]
        else:
            self._turns += 1
        while self._turns > MAX_TURNS or len(sessions) > MAX_SESSIONS:
            self._turns -= len(sessions.popitem(last=False)[1].turns)

    def selected(
        self, selection: Selection, ids: Iterable[str] | None = None
    ) -> Iterator[SessionTotals | None]:
        """Each session's sums over its turns in the selection's span, or None if it has none."""
        since, until = selection.span
        for id in list(self._sessions) if ids is None else ids:
            totals, turns = astuple(kept) if (kept := self._sessions.get(id)) else (None, ())
            if not (id and totals and selection.names(totals) and totals.overlaps(since, until)):
                yield None
            elif since <= totals.first_at and totals.last_at < until:
                yield totals
            else:
                part: dict[str, SessionTotals] = {}
                for turn in map(_unpack, turns):
                    if since <= turn.started_at < until:
                        count_in(part, turn)
                yield part.get(id)

    def ids_starting(self, start: str) -> list[str]:
        return [id for id in self._sessions if id.startswith(start)]

    def children(self, parents: Collection[str]) -> list[str]:
        return [id for id, kept in self._sessions.items() if kept.totals.parent in parents]

    def turns(self, session: str) -> list[TurnRecord]:
        kept = self._sessions.get(session)
        return [_record(turn) for turn in (kept.turns if kept else ())]

    def requests(self, id: str) -> Iterator[list[TurnRecord]]:
        """Those with this request id or trace id. An index would cost every request memory."""
        packed_id = _ENCODER.encode(id)
        for kept in list(self._sessions.values()):
            likely = [_record(turn) for turn in kept.turns if packed_id in turn]
            yield [turn for turn in likely if id in (turn.request_id, turn.trace_id)]


def _record(packed: bytes) -> TurnRecord:
    return TurnRecord(**asdict(_unpack(packed)))
