"""The path of every request: fingerprint, identify, place and reserve, forward, settle."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from kvhome.carry import Carrier
from kvhome.engines.attempts import Attempts
from kvhome.engines.client import EngineError, Engines, Reply
from kvhome.engines.reading import ReplyReader
from kvhome.insight.settled import Settled
from kvhome.placement.decision import Decision, Placer, Reason
from kvhome.placement.node import Node
from kvhome.placement.reservation import Reservation
from kvhome.placement.usage import Usage
from kvhome.prompt.body import BODIES, ResponsesBody, decode
from kvhome.prompt.call import Call
from kvhome.prompt.client_id import ClientId, client_id
from kvhome.prompt.fingerprint import Fingerprint, Key, fingerprint

# Of 10 ms each, before a request that could otherwise only fail.
RESPONSE_WAITS = 25


@dataclass(slots=True)
class Turn:
    call: Call
    prompt: Fingerprint
    client: ClientId
    streamed: bool
    # The engine may keep the response, for a later `previous_response_id`.
    stored: bool

    # What whoever forwards it has found out.
    usage: Usage = Usage()  # noqa: RUF009
    failed: bool = False


@dataclass(slots=True)
class Answer:
    decision: Decision
    reply: Reply
    chunks: AsyncIterator[bytes]


@dataclass
class Router:
    placer: Placer
    engines: Engines
    carrier: Carrier
    key: Key
    session_headers: Sequence[str] = ()
    on_settled: Callable[[Settled], None] = lambda settled: None

    def begin(self, call: Call) -> Turn:
        body = decode(call.body, BODIES[call.api])
        return Turn(
            call,
            fingerprint(body, self.key),
            client_id(call.headers, body, self.key, self.session_headers),
            streamed=bool(body.stream),
            stored=isinstance(body, ResponsesBody) and body.store is not False,
        )

    def locate(self, turn: Turn, tried: Collection[Node] = ()) -> Decision:
        return self.placer.decide(turn.prompt, turn.client, time.time(), tried)

    @contextmanager
    def reserve(self, turn: Turn, decision: Decision) -> Iterator[Reservation]:
        """Owns the node's load. However the block ends, the turn is settled or retracted."""
        turn.failed = False
        reservation = Reservation(self.placer, decision, turn.streamed, time.time())
        try:
            if decision.reason.moved and self.engines.may_act_for(turn.call.headers):
                self.carrier.hint(decision.node, turn.call)
            yield reservation
        finally:
            if turn.failed and reservation.first_token_at is None:
                reservation.retract(time.time())
            else:
                reservation.settle(turn.usage, time.time())
            headers = turn.call.headers
            self.on_settled(
                Settled(
                    decision,
                    turn.usage,
                    headers.get("x-request-id", ""),
                    headers.get("user-agent", ""),
                    "",
                    reservation.started_at,
                    reservation.first_token_at,
                    time.time(),
                    turn.failed,
                )
            )

    @asynccontextmanager
    async def forward(self, turn: Turn) -> AsyncIterator[Answer]:
        """Sends the client's bytes to the best node that answers."""
        call, attempts = turn.call, Attempts()
        await self._await_stored_response(turn)
        while not attempts.answered:
            decision = self.locate(turn, attempts.tried)
            node, url = decision.node, decision.node.url + call.target
            with attempts.on(node), self.reserve(turn, decision) as reservation:
                try:
                    async with self.engines.send("POST", url, call.headers, call.body) as reply:
                        attempts.answered = True
                        turn.failed = reply.status != 200
                        yield Answer(decision, reply, self._relay(turn, reservation, reply))
                except EngineError:
                    turn.failed = True
                    raise

    def accepted(self, turn: Turn, decision: Decision) -> None:
        """The engine has computed the prompt, so from now on the branch can be carried."""
        session, branch, _, side_call = decision.lineage
        if not side_call and decision.reason is not Reason.PINNED:
            self.carrier.keep((session, branch), turn.call, turn.prompt.size, decision.node)

    async def _relay(
        self, turn: Turn, reservation: Reservation, reply: Reply
    ) -> AsyncIterator[bytes]:
        """The engine's bytes as they arrive, with a glance at the first and the last."""
        reader = ReplyReader(reply.streamed)
        async for chunk in reply.chunks():
            reader.feed(chunk)
            if reservation.first_token_at is None:
                self._note_response(turn, reservation, reader)
                if reader.has_output:
                    reservation.first_token(time.time())
                    self.accepted(turn, reservation.decision)
            yield chunk
        reader.finish()
        self._note_response(turn, reservation, reader)
        turn.usage, turn.failed = reader.usage, turn.failed or reader.failed
        if not (turn.failed or reader.has_output):
            self.accepted(turn, reservation.decision)

    def _note_response(self, turn: Turn, reservation: Reservation, reader: ReplyReader) -> None:
        if turn.stored and reader.response_id:
            reservation.stored_as(self.key.hash("response", reader.response_id), time.time())
            turn.stored = False

    async def _await_stored_response(self, turn: Turn) -> None:
        """A quick client can name a response before the replica that served it has told us."""
        named, state = turn.prompt.previous_response, self.placer.state
        for _ in range(RESPONSE_WAITS):
            if not named or named in state.responses or len(state.replicas) < 2:
                return
            await asyncio.sleep(0.01)
