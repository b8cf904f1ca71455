"""One `ext_proc` stream, which carries one HTTP request and then its response.

Each comes as headers, body and perhaps trailers, and goes on only as we send those back in order.
"""

import math
import re
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

import grpc

from kvhome.edge import keep_alive
from kvhome.edge.grpc_reading import Context
from kvhome.edge.picker import messages
from kvhome.edge.picker.messages import Message, Side
from kvhome.plumbing import clock
from kvhome.plumbing.headers import HOP_HEADERS

# Envoy asks for at most 64 KiB a message.
CHUNK_BYTES = 60 * 1024
# In which an Envoy further ahead says how long it will wait.
TIMEOUT_HEADER = "x-envoy-expected-rq-timeout-ms"


class Gone(Exception):
    """The gateway has ended the stream, or has given up on the request."""


@dataclass
class GatewayReply:
    status: int
    headers: dict[str, str]
    # The endpoint that it came from, if the gateway says.
    served: str | None
    chunks: AsyncIterator[bytes]

    async def read(self) -> bytes:
        return await anext(self.chunks, b"")


class Gateway:
    def __init__(self, context: Context) -> None:
        self._context = context
        # The client's, with lower-case names.
        self.headers: dict[str, str] = {}
        self.method = self.path = self.query = ""
        self.full_duplex = True
        # The endpoints to pick from, or None for all.
        self.subset: list[str] | None = None
        # Whether the request has been checked and passed on.
        self.dispatched = False
        # Whether the client has been sent the start of an event stream.
        self.streaming = False
        # How the request or the response that is being read has ended, if it has.
        self._ended_with: str | None = None

    async def read_request_head(self) -> None:
        message = await self._read("request_headers")
        given = messages.read_headers(message.request_headers)
        self.method = given.get(":method", "")
        self.path, _, self.query = given.get(":path", "").partition("?")
        self.headers = {name: value for name, value in given.items() if not name.startswith(":")}
        self.full_duplex = messages.is_full_duplex(message)

    def seconds_left(self, arrived_at: float) -> float:
        """Until the gateway, or a proxy ahead of it, gives up on a request that is sent nothing."""
        stated = self.headers.get(TIMEOUT_HEADER, "")
        route_seconds = int(stated) / 1000 if re.fullmatch("[0-9]{1,9}", stated) else 0
        seconds = min(route_seconds or math.inf, keep_alive.SILENT_SECONDS) - (
            clock.now() - arrived_at
        )
        return min(seconds, self._context.time_remaining() or math.inf)

    async def read_response_head(self) -> GatewayReply:
        message = await self._read("response_headers")
        given = messages.read_headers(message.response_headers)
        served = messages.read_endpoints(message, *messages.SERVED) or [""]
        status = int(given.get(":status", 200))
        return GatewayReply(status, given, served[0] or None, self.chunks("response"))

    async def chunks(self, side: Side) -> AsyncIterator[bytes]:
        body, trailers = f"{side}_body", f"{side}_trailers"
        while not self._ended_with:
            message = await self._read(body, trailers)
            if chunk := getattr(message, body).body:
                yield chunk

    async def send_request(
        self, endpoints: str, passed: Mapping[str, str], ours: Mapping[str, str], body: bytes
    ) -> None:
        """Of the client's headers, the engine sees only those `passed` and the gateway's own."""
        changed = {name: value for name, value in passed.items() if self.headers.get(name) != value}
        changed |= ours
        removed = self.headers.keys() - passed.keys() - HOP_HEADERS
        await self._context.write(messages.destination(endpoints, changed, removed))
        for start in range(0, len(body), CHUNK_BYTES):
            await self.send_chunk("request", body[start : start + CHUNK_BYTES])
        await self.send_end("request")
        self.dispatched = True

    async def send_response_head(
        self, reply: GatewayReply, shown: Mapping[str, str], labels: Mapping[str, str]
    ) -> None:
        """Of the engine's headers, the client sees only those `shown` and the gateway's own."""
        removed = reply.headers.keys() - shown.keys() - HOP_HEADERS - {":status"}
        await self._context.write(messages.response_headers(labels, removed))
        self.streaming = "event-stream" in reply.headers.get("content-type", "")

    async def send_chunk(self, side: Side, chunk: bytes) -> None:
        await self._context.write(messages.body(side, chunk, last=False))

    async def send_end(self, side: Side) -> None:
        """In the way that the gateway ended this side."""
        if self._ended_with == "body":
            await self._context.write(messages.body(side, b"", last=True))
        elif self._ended_with == "trailers":
            await self._context.write(messages.trailers(side))

    async def answer(self, status: int, headers: Mapping[str, str], content: object) -> None:
        await self._context.write(messages.immediate(status, headers, content))

    async def _read(self, *kinds: str) -> Message:
        if (data := await self._context.read()) is grpc.aio.EOF:
            raise Gone
        if (kind := (message := messages.parse(data)).WhichOneof("request")) not in kinds:
            raise Gone
        side, _, part = kind.partition("_")
        ended = part == "trailers" or getattr(message, kind).end_of_stream
        self._ended_with = part if ended else None
        if side == "request":
            subset = messages.read_endpoints(message, *messages.SUBSET)
            self.subset = self.subset if subset is None else subset
        return message
