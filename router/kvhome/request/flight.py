"""A turn, and one try of it on one node: what its reply shows, and what follows from that."""

from dataclasses import dataclass, replace

from kvhome.engines.client import TAG_HEADER, node_headers
from kvhome.engines.reading import ReplyReader
from kvhome.insight.settled import Settled
from kvhome.placement.decision import Decision, Reason
from kvhome.placement.reservation import Reservation
from kvhome.placement.usage import Usage
from kvhome.plumbing import clock
from kvhome.pools.carrier import Carrier
from kvhome.prompt.call import Call
from kvhome.prompt.parsed import ParsedRequest
from kvhome.request.admission import Ticket


@dataclass(slots=True)
class Turn:
    ticket: Ticket
    # As the engine is to get it. The body goes once an engine has computed it.
    call: Call
    parsed: ParsedRequest

    @property
    def request_id(self) -> str:
        return self.call.headers["x-request-id"]


def engine_headers(decision: Decision) -> dict[str, str]:
    """What the router adds to a request."""
    session, branch, turn = decision.lineage.session, decision.lineage.branch, decision.turn
    return node_headers(decision.node) | {TAG_HEADER: f"{session:016x}-{branch:016x}-{turn}"}


class Flight:
    """Whoever forwards the request calls `replied` and `feed`, or else reports the outcome."""

    def __init__(self, turn: Turn, reservation: Reservation, carrier: Carrier) -> None:
        self.turn, self.decision = turn, reservation.decision
        self.usage = Usage()
        self.failed = False
        self.reader: ReplyReader | None = None
        self._reservation, self._carrier = reservation, carrier
        self._may_store = turn.parsed.stored

    @property
    def has_output(self) -> bool:
        return self._reservation.first_token_at is not None

    def replied(self, status: int, streamed: bool) -> None:
        self.failed = status != 200
        self.reader = None if self.failed else ReplyReader(streamed)

    def feed(self, chunk: bytes) -> None:
        """A glance at the first events. The last ones are read at the end."""
        if reader := self.reader:
            reader.feed(chunk)
            if not self.has_output:
                self._note_response(reader)
                if reader.has_output:
                    self.first_token()
                    self.accepted()

    def first_token(self) -> None:
        self._reservation.first_token(clock.now())

    def accepted(self, may_carry: bool = True) -> None:
        """The engine has computed the prompt, so from now on the branch can be carried."""
        turn, decision = self.turn, self.decision
        session, branch, _, side_call = decision.lineage
        if may_carry and turn.call.body and not side_call and decision.reason is not Reason.PINNED:
            self._carrier.keep((session, branch), turn.call, decision.prompt.size, decision.node)
        turn.call = replace(turn.call, body=b"")
        turn.ticket.release_body()

    def finish(self, cut: bool = False) -> bool:
        """Reads the end of what was fed, and says whether that was the whole answer.

        If its connection was `cut`, a finished choice is not enough: there may have been others.
        """
        reader, self.reader = self.reader, None
        if reader is None:
            return True
        reader.finish()
        self._note_response(reader)
        self.usage, self.failed = reader.usage, self.failed or reader.failed
        whole = reader.ended or (reader.finished and not cut)
        if whole and not self.failed:
            self.accepted()
        return whole

    def settle(self) -> Settled:
        self.finish()
        reservation, turn, now = self._reservation, self.turn, clock.now()
        if self.failed and not self.has_output:
            reservation.retract(now)
        else:
            reservation.settle(self.usage, now)
        return Settled(
            self.decision,
            self.usage,
            turn.request_id,
            turn.call.headers.get("user-agent", ""),
            turn.ticket.tenant.name,
            reservation.started_at,
            reservation.first_token_at,
            now,
            self.failed,
        )

    def _note_response(self, reader: ReplyReader) -> None:
        if self._may_store and reader.response_id:
            response = self.turn.ticket.tenant.key.hash("response", reader.response_id)
            self._reservation.stored_as(response, clock.now())
            self._may_store = False
