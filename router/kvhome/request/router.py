"""The path of every request: fingerprint, identify, place and reserve, forward, settle."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

from kvhome.engines.client import Engines, passed_headers
from kvhome.engines.connections import EngineError, Reply
from kvhome.insight.settled import Settled
from kvhome.placement.decision import Decision, Placer
from kvhome.placement.node import Node
from kvhome.placement.reservation import Reservation
from kvhome.plumbing import clock
from kvhome.pools.carrier import Carrier
from kvhome.prompt.api import Api
from kvhome.prompt.call import Call
from kvhome.prompt.parsed import salted
from kvhome.request.admission import Admission, Ticket
from kvhome.request.attempts import Attempts, Failover
from kvhome.request.flight import Flight, Turn, engine_headers
from kvhome.request.parser import Parser
from kvhome.request.response import Answer
from kvhome.request.watchdog import R, Watch, Watchdog

# Of 10 ms each, before a request that could otherwise only fail.
RESPONSE_WAITS = 50


@dataclass(kw_only=True)
class Router:
    """An edge takes a ticket from `admission`, begins a turn, and forwards or reserves it."""

    admission: Admission
    parser: Parser
    placer: Placer
    engines: Engines
    failover: Failover
    watchdog: Watchdog
    carrier: Carrier
    on_settled: Callable[[Settled], None]

    async def begin(self, ticket: Ticket, api: Api, body: bytes, query: str = "") -> Turn:
        tenant, headers = ticket.tenant, ticket.headers
        parsed = await self.parser.parse(api, body, headers, tenant.key)
        if tenant.name:
            body = salted(body, parsed.cache_salt, tenant.key)
        await self.await_stored_response(parsed.prompt.previous_response)
        return Turn(ticket, Call(api, body, headers, query), parsed)

    def locate(self, turn: Turn, tried: Collection[Node] = ()) -> Decision:
        decision = self.placer.decide(turn.parsed.prompt, turn.parsed.client, clock.now(), tried)
        self.admission.make_room(decision)
        return decision

    @contextmanager
    def reserve(
        self, turn: Turn, decision: Decision, streamed: bool, started_at: float | None = None
    ) -> Iterator[Flight]:
        """Owns the node's load. However the block ends, the turn is settled or retracted."""
        reservation = Reservation(self.placer, decision, streamed, started_at or clock.now())
        flight = Flight(turn, reservation, self.carrier)
        try:
            if decision.reason.moved and self.engines.may_act_for(turn.call.headers):
                self.carrier.hint(decision.node, turn.call)
            yield flight
        except EngineError:
            flight.failed = True
            raise
        finally:
            self.on_settled(flight.settle())

    @asynccontextmanager
    async def forward(self, turn: Turn) -> AsyncIterator[Answer]:
        """Sends the client's bytes to the best node that answers."""
        tip = turn.parsed.prompt.hashes[-1]
        attempts = Attempts(self.failover, partial(self.locate, turn), turn.request_id, tip)
        while not attempts.answered:
            decision = await self.place(attempts.choose)
            with (
                attempts.on(decision.node),
                self.reserve(turn, decision, turn.parsed.streamed) as flight,
                await self._send(flight, attempts.may_reuse_connection) as reply,
                self.watchdog.watching(watch_for(flight, reply)) as watch,
            ):
                await reply.begun()
                attempts.judge(decision.node, reply.status)
                flight.replied(reply.status, reply.streamed)
                yield Answer(watch, attempts, flight)

    async def place(self, choose: Callable[[], Decision]) -> Decision:
        """After a node's death, the cold prefills that it causes take turns."""
        decision, held_seconds = choose(), 0.0
        while seconds := self.placer.hold_seconds(decision, held_seconds):
            await asyncio.sleep(seconds)
            decision, held_seconds = choose(), held_seconds + seconds
        return decision

    async def await_stored_response(self, named: int) -> None:
        """A quick client can name a response before the replica that served it has told us."""
        state = self.placer.state
        for _ in range(RESPONSE_WAITS):
            if not named or named in state.store.responses or len(state.store.replicas) < 2:
                return
            await asyncio.sleep(0.01)

    async def _send(self, flight: Flight, reuse: bool) -> Reply:
        call, node = flight.turn.call, flight.decision.node
        headers = passed_headers(call.headers) | engine_headers(flight.decision)
        return await self.engines.send("POST", node.url + call.target, headers, call.body, reuse)


def watch_for(flight: Flight, reply: R) -> Watch[R]:
    decision, parsed = flight.decision, flight.turn.parsed
    expected_seconds = decision.chosen.first_token_seconds
    unsent_tokens = 0 if parsed.streamed else parsed.max_tokens
    return Watch(decision.node, reply, decision.prompt_tokens, expected_seconds, unsent_tokens)
