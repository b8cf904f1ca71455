"""An engine's reply on its way through the gateway: what it shows of the turn and of the node."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kvhome.edge.labels import REQUEST_ID
from kvhome.edge.picker.gateway import Gateway, ResponseHead
from kvhome.edge.picker.progress import Progress
from kvhome.engines.connections import ConnectionLost, EngineError
from kvhome.fleet.checks import HealthChecks
from kvhome.placement.node import Node
from kvhome.request.attempts import Attempts, refusal_for
from kvhome.request.flight import Flight
from kvhome.request.watchdog import Watch

log = logging.getLogger(__name__)

# A gateway says these of an engine that was down already, so they cast no doubt on the prompt.
GATEWAY_STATUSES = (502, 503, 504)
CUT_SHORT = "the stream ended before the answer did"


@dataclass(slots=True)
class Relay:
    gateway: Gateway
    # It is the gateway that retries. This only keeps the score of nodes and prompts.
    attempts: Attempts[Any]
    health: HealthChecks
    request_id: str

    @contextmanager
    def on(self, node: Node) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            log.warning(
                "node %s failed: %s", node.name, error, extra={"request_id": self.request_id}
            )
            self.attempts.blame(node)
            raise refusal_for(node, error) from None

    async def pass_on(
        self,
        head: ResponseHead,
        labels: Mapping[str, str],
        watch: Watch[Progress],
        flight: Flight | None,
    ) -> None:
        """Raises `EngineError`, short of the end, if the reply is not the whole answer."""
        gateway, node, progress = self.gateway, watch.node, watch.reply
        if head.status in GATEWAY_STATUSES:
            self.health.failed(node)
        elif head.status >= 500:
            self.attempts.blame(node)
        if flight:
            flight.replied(head.status, head.streamed)
        stream = flight if head.status == 200 and head.streamed else None
        await gateway.send_response_head(head, {**labels, REQUEST_ID: self.request_id})

        async for chunk in gateway.chunks("response"):
            progress.chunks_received += 1
            if flight:
                flight.feed(chunk)
            if not watch.has_output and (stream is None or stream.has_output):
                watch.has_output = True
                if head.status == 200:
                    self.attempts.acquit(node)
            whole = gateway.body_ended and (stream is None or stream.finish())
            progress.paused = True
            await gateway.send_chunk("response", chunk, last=whole)
            progress.paused = False
            if gateway.body_ended and not whole:
                raise ConnectionLost(CUT_SHORT)
        if stream and not stream.finish():
            raise ConnectionLost(CUT_SHORT)
        if stream and stream.failed:
            self.attempts.blame(node)
        await gateway.send_trailers("response")

    async def pass_unread(self, head: ResponseHead) -> None:
        gateway = self.gateway
        await gateway.send_response_head(head, {REQUEST_ID: self.request_id})
        async for chunk in gateway.chunks("response"):
            await gateway.send_chunk("response", chunk, gateway.body_ended)
        await gateway.send_trailers("response")
