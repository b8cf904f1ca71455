"""A request's way through a gateway: pick an endpoint, see who served, and read the reply."""

import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from kvhome.edge.labels import REQUEST_ID, labels, node_labels
from kvhome.edge.picker.endpoints import endpoint_of, fallback_for, is_at, outside
from kvhome.edge.picker.gateway import Gateway
from kvhome.edge.picker.progress import Progress, tracked
from kvhome.edge.picker.relay import Relay
from kvhome.engines.client import node_headers, passed_headers
from kvhome.errors import Refusal
from kvhome.placement.decision import Decision, Reason
from kvhome.placement.node import Node
from kvhome.plumbing import clock
from kvhome.request.admission import Ticket
from kvhome.request.attempts import Attempts
from kvhome.request.errand import BYTES_PER_TOKEN, Chooser
from kvhome.request.flight import Flight, Turn, engine_headers
from kvhome.request.router import Router, watch_for
from kvhome.request.watchdog import Watch

log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, router: Router, gateway: Gateway, ticket: Ticket) -> None:
        self._router, self._gateway, self._headers = router, gateway, ticket.headers
        self._id, self._nodes = ticket.headers[REQUEST_ID], router.placer.state.nodes.values()

    async def turn(self, turn: Turn, with_fallback: bool) -> None:
        router, tip = self._router, turn.parsed.prompt.hashes[-1]
        attempts = Attempts(
            router.failover, lambda _: router.locate(turn, self._outside()), self._id, tip
        )
        decision = await router.place(attempts.choose)
        picked, sent_at, relay = decision.node, clock.now(), self._relay(attempts)
        fallback = with_fallback and fallback_for(decision, router.placer, self._outside())

        async with self._flying(relay, turn, decision, sent_at) as (flight, watch):
            nodes = [picked, fallback] if fallback else [picked]
            await self._send(nodes, engine_headers(decision), turn.call.body)
            head = await self._gateway.read_response_head()
            if head.served is None or is_at(picked, head.served):
                await relay.pass_on(head, labels(decision), watch, flight)
                return
            flight.failed = True
            router.failover.health.failed(picked)

        if actual := self._decide_for(head.served, turn, picked.rank):
            async with self._flying(relay, turn, actual, sent_at) as (flight, watch):
                await relay.pass_on(head, labels(actual), watch, flight)
        else:
            await relay.pass_unread(head)

    async def errand(self, body: bytes, reason: Reason, choose: Chooser) -> None:
        router, node = self._router, choose(self._outside())
        relay = self._relay(Attempts(router.failover, choose, self._id))
        with relay.on(node), node.ledger.errand():
            async with tracked() as progress:
                watch = Watch(node, progress, len(body) / BYTES_PER_TOKEN, 0, 0)
                with router.watchdog.watching(watch):
                    await self._send([node], node_headers(node), body)
                    head = await self._gateway.read_response_head()
                    if head.served is None or is_at(node, head.served):
                        await relay.pass_on(head, node_labels(node, reason), watch, None)
                        return
        await relay.pass_unread(head)

    @asynccontextmanager
    async def _flying(
        self, relay: Relay, turn: Turn, decision: Decision, sent_at: float
    ) -> AsyncIterator[tuple[Flight, Watch[Progress]]]:
        router, streamed = self._router, turn.parsed.streamed
        with relay.on(decision.node), router.reserve(turn, decision, streamed, sent_at) as flight:
            async with tracked() as progress:
                with router.watchdog.watching(watch_for(flight, progress)) as watch:
                    yield flight, watch

    async def _send(self, nodes: Sequence[Node], ours: Mapping[str, str], body: bytes) -> None:
        # Set anew, since a gateway passes on every copy of a header that the client repeats.
        restated = {k: v for k, v in self._headers.items() if k in ("authorization", REQUEST_ID)}
        if body:
            restated |= {"content-type": "application/json", "content-length": str(len(body))}
        endpoints = ",".join(filter(None, map(endpoint_of, nodes)))
        passed = passed_headers(self._headers)
        await self._gateway.send_request(endpoints, passed, restated | dict(ours), body)

    def _relay(self, attempts: Attempts[Any]) -> Relay:
        return Relay(self._gateway, attempts, self._router.failover.health, self._id)

    def _outside(self) -> set[Node]:
        return outside(self._nodes, self._gateway.subset)

    def _decide_for(self, served: str, turn: Turn, rank: int | None) -> Decision | None:
        """None if the gateway went to an endpoint that we would never pick, or do not know."""
        there = {node for node in self._nodes if is_at(node, served) and node.rank in (rank, None)}
        prompt, client = turn.parsed.prompt, turn.parsed.client
        try:
            return self._router.placer.decide(prompt, client, clock.now(), {*self._nodes} - there)
        except Refusal:
            log.warning("the gateway used %s, which is not eligible", served)
            return None
