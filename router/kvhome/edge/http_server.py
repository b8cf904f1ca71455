"""The traffic port's connections, on aiohttp's low-level server."""

import asyncio
import select
import socket
import ssl
import struct
from collections.abc import Awaitable, Callable
from typing import cast

import msgspec
from aiohttp import EMPTY_PAYLOAD, HttpVersion11, StreamReader, web

from kvhome.edge.http_errors import error_body
from kvhome.errors import Refusal
from kvhome.plumbing.address import Address, naming_the_cause

# This leaves room for a large JWT.
MAX_HEADER_BYTES = 32 * 1024
MAX_HEADERS = 128
# All of a request's headers together. They are kept for as long as it lasts.
MAX_HEAD_BYTES = 64 * 1024
# A usual body arrives whole, without pausing its socket.
READ_BUFFER_BYTES = 2**19
# A load balancer that reuses a connection as we close it gives a 502. Google's keeps one for 600 s.
KEEP_ALIVE_SECONDS = 650
# A new connection has this long to send its first request's headers.
HEADER_SECONDS = 75
# It has this long while so many are open that they could use up the process's files.
CROWDED_HEADER_SECONDS = 1
# The rest of a refused body is thrown away for this long, so that its client gets to read why.
LINGER_SECONDS = 10
# How soon, and at the least how often, to look whether a client that sends no more is still there.
FIRST_LOOK_SECONDS = 0.005
MAX_LOOK_SECONDS = 1.0
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
NOT_HTTP = (
    f"The request is not valid HTTP, or lacks Host, or repeats a header that may come once,"
    f" or has over {MAX_HEADERS} headers, "
    f"or one over {MAX_HEADER_BYTES // 1024} KiB, or over {MAX_HEAD_BYTES // 1024} KiB of them."
)

# It is told whether the connection may be kept for another request.
Handler = Callable[[web.BaseRequest, bool], Awaitable[web.StreamResponse]]


class _Connection(web.RequestHandler):
    def __init__(
        self, server: web.Server, transports: set[asyncio.Transport], max_idle: int
    ) -> None:
        """Its transport is in `transports` for as long as it is open."""
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            lingering_time=LINGER_SECONDS,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
            read_bufsize=READ_BUFFER_BYTES,
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
        )
        self._transports, self._max_idle = transports, max_idle
        self.serving: web.BaseRequest | None = None
        self._is_half_closed = False
        # The latest request's body, and how much has come since it ended.
        self._body: StreamReader = EMPTY_PAYLOAD
        self._head_bytes = 0
        # It ends a connection whose client sends no first request, or reads no reply.
        self._limit: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)
        self._transports.add(self._socket)
        is_crowded = len(self._transports) > self._max_idle
        self.abort_after(CROWDED_HEADER_SECONDS if is_crowded else HEADER_SECONDS)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._transports.discard(self._socket)
        self._body = EMPTY_PAYLOAD  # It refers back to this connection.
        self.abort_after(None)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.abort_after(KEEP_ALIVE_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.abort_after(None)

    def data_received(self, data: bytes) -> None:
        """aiohttp limits each header but not their sum, and tells no handler of a broken body."""
        queued, body, was_in_body = len(self._messages), self._body, not self._body.is_eof()
        super().data_received(data)
        if len(self._messages) > queued:
            (_, self._body), self._head_bytes = self._messages[-1], 0
            if not body.is_eof():  # What has followed it is the parser's error.
                body.set_exception(web.RequestPayloadError())
                body.feed_eof()
        elif not was_in_body:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                super().data_received(b"\0")  # No head may hold this, so the parser refuses it.

    def abort_after(self, seconds: float | None) -> None:
        if self._limit:
            self._limit.cancel()
        self._limit = None
        if seconds is not None:
            self._limit = asyncio.get_running_loop().call_later(seconds, self._socket.abort)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """For bytes that are not HTTP. aiohttp would quote them, in its answer and in the log."""
        body = msgspec.json.encode(error_body("", Refusal(400, NOT_HTTP)))
        response = web.Response(status=400, body=body, content_type="application/json")
        response.force_close()
        return response

    def eof_received(self) -> bool:  # type: ignore[override]
        """Whether to keep the connection, for a client that has only closed its sending half.

        Such a client does so along with its request, and TLS has no way to.
        """
        if self._is_half_closed:  # It is told again whenever reading resumes.
            return True
        if self.ssl_context or (self.serving and self.serving.writer.output_size):
            return False
        self._is_half_closed = True
        self._look_for_client_after(FIRST_LOOK_SECONDS)
        return True

    def _look_for_client_after(self, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._look_for_client, seconds)

    def _look_for_client(self, waited_seconds: float) -> None:
        """One that has left looks the same until it is sent something, and answers with a reset."""
        transport, request = self._socket, self.serving
        if transport.is_closing():
            return
        was_reset = transport.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_ERROR
        )
        # HTTP/1.0 has no interim response to send, so its client is taken to have left.
        if request is None or was_reset or request.version < HttpVersion11:
            transport.close()
            return
        if waited_seconds == MAX_LOOK_SECONDS and not request.content.is_eof():
            transport.close()  # The rest of its body can never come.
            return
        is_due = waited_seconds in (FIRST_LOOK_SECONDS, MAX_LOOK_SECONDS)
        if is_due and not request.writer.output_size:
            transport.write(CONTINUE)
        self._look_for_client_after(min(2 * waited_seconds, MAX_LOOK_SECONDS))


def cut(transport: asyncio.Transport, is_framed: bool) -> None:
    """Ends a response so that no client can take it for whole.

    One that has chunks or a length shows by itself that its end is missing. Others need a reset.
    """
    if transport.is_closing():
        return
    if not is_framed:
        no_linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, no_linger
        )
    if is_framed and not transport.get_write_buffer_size():
        transport.close()
    else:
        transport.abort()


class HttpServer:
    def __init__(self, handle: Handler, max_idle: int) -> None:
        """`handle` raises nothing, and is cancelled if its client leaves.

        While more connections than `max_idle` are open, each is closed after its request.
        """
        self._handle, self._max_idle = handle, max_idle
        self._server = web.Server(self._serve, handler_cancellation=True)
        self._transports: set[asyncio.Transport] = set()
        self._listener: asyncio.Server | None = None

    async def listen(self, address: Address, tls: ssl.SSLContext | None) -> Address:
        with naming_the_cause(address):
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: _Connection(self._server, self._transports, self._max_idle),
                *address,
                ssl=tls,
                backlog=4096,
            )
        return Address(address.host, self._listener.sockets[0].getsockname()[1])

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.close()

    def is_flushed(self) -> bool:
        """Whether the kernel has all that was written, after which an exit cuts nothing short.

        Under TLS a transport does not count all that it holds, but it holds bytes only while its
        socket is full.
        """
        sockets = select.poll()
        transports = [each for each in self._transports if not each.is_closing()]
        for transport in transports:
            sockets.register(transport.get_extra_info("socket").fileno(), select.POLLOUT)
        is_buffered = any(each.get_write_buffer_size() for each in self._transports)
        return not is_buffered and len(sockets.poll(0)) == len(transports)

    async def stop(self) -> None:
        """Requests have had their time by now."""
        for connection in self._server.connections:
            request = cast(_Connection, connection).serving
            if request and request.transport:
                cut(request.transport, is_framed=request.version >= HttpVersion11)
        for transport in list(self._transports):
            transport.abort()
        await self._server.shutdown()

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(_Connection, request.protocol)
        if not connection.writing_paused:
            connection.abort_after(None)
        connection.serving = request
        try:
            return await self._handle(request, len(self._transports) <= self._max_idle)
        finally:
            connection.serving = None
