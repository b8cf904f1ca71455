"""The traffic port's HTTP/1.1 server, on httptools.

A general framework costs more for each request than all of routing does, and cannot let an engine's
events go from one socket to the other without waking a task.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable, Coroutine
from typing import cast

import httptools

from kvhome.edge.http_exchange import MAX_UNSENT_BYTES, Exchange
from kvhome.plumbing.address import Address, naming_the_cause

# Room for a large JWT.
MAX_HEADER_BYTES = 32 * 1024
MAX_HEADERS = 128
# All of them together. They are kept for as long as their request lasts.
MAX_HEAD_BYTES = 64 * 1024
# Requests sent on one connection without waiting for answers. They are served with no pause.
MAX_PIPELINED = 32
# To send a request's headers, or to send none. Load balancers keep a connection for 60 s.
HEADER_SECONDS = 75
# The rest of a refused body is thrown away for this long, so that its client gets to read why.
LINGER_SECONDS = 10
NOT_HTTP = (
    f"The request is not valid HTTP, or is behind {MAX_PIPELINED} others on its connection, "
    f"or has over {MAX_HEADERS} headers, "
    f"or one over {MAX_HEADER_BYTES // 1024} KiB, or over {MAX_HEAD_BYTES // 1024} KiB of them."
)

Handler = Callable[[Exchange], Coroutine[None, None, None]]


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, handle: Handler, open_connections: "set[_Connection]") -> None:
        self._handle, self._open, self._loop = handle, open_connections, asyncio.get_running_loop()
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._target, self._headers = b"", cast(list[tuple[bytes, bytes]], [])
        # Received since the last piece of a body. httptools would keep any amount of them.
        self._framing_bytes = 0
        # The request whose body is arriving, and those not yet answered. The first has the task.
        self._arriving: Exchange | None = None
        self._unanswered: deque[Exchange] = deque()
        # Received while one of those was waiting for another.
        self._early_bytes = 0
        self._writable = True
        self.task: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(MAX_UNSENT_BYTES)
        self._open.add(self)
        self._idle_until = self._loop.time() + HEADER_SECONDS
        self._timer = self._loop.call_at(self._idle_until, self._end_if_idle)

    def connection_lost(self, error: Exception | None) -> None:
        self._open.discard(self)
        self._timer.cancel()
        self._parser = None
        if self.task:
            self.task.cancel()

    def pause_writing(self) -> None:
        self._set_writable(False)

    def resume_writing(self) -> None:
        self._set_writable(True)

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
            if self._framing_bytes > MAX_HEAD_BYTES:
                raise httptools.HttpParserError
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse_the_rest()
        # A socket that is not read does not show that its client has left, so a little is taken.
        if len(self._unanswered) > 1:
            self._early_bytes += len(data)
            if self._early_bytes > MAX_HEAD_BYTES:
                self.transport.pause_reading()

    def on_message_begin(self) -> None:
        self._target, self._headers = b"", []

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))
        if len(self._headers) > MAX_HEADERS or len(value) > MAX_HEADER_BYTES:
            raise httptools.HttpParserError

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser is None or parser.should_upgrade():
            return
        if self._framing_bytes > MAX_HEAD_BYTES and self._head_bytes() > MAX_HEAD_BYTES:
            raise httptools.HttpParserError
        if len(self._unanswered) >= MAX_PIPELINED:
            raise httptools.HttpParserError
        headers = {
            name.decode().lower(): value.decode(errors="surrogateescape").rstrip(" \t")
            for name, value in self._headers
        }
        exchange = Exchange(self.transport, headers)
        exchange.set_line(parser.get_method(), self._target, parser.get_http_version())
        exchange.keeps_alive &= parser.should_keep_alive()
        self._framing_bytes, self._arriving = 0, exchange
        self._enqueue(exchange)

    def on_body(self, piece: bytes) -> None:
        self._framing_bytes = 0
        if self._arriving:
            self._arriving.receive(piece)

    def on_message_complete(self) -> None:
        self._framing_bytes = 0
        if arrived := self._arriving:
            self._arriving = None
            arrived.end_body()
            if arrived.ended and not arrived.keeps_alive:
                self.transport.close()
            elif arrived.ended:
                self._idle_until = self._loop.time() + HEADER_SECONDS

    def _set_writable(self, writable: bool) -> None:
        self._writable = writable
        if self._unanswered:
            self._unanswered[0].set_writable(writable)

    def _head_bytes(self) -> int:
        return len(self._target) + sum(len(name) + len(value) for name, value in self._headers)

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser stops at an offer such as Java's h2c. It is read again as a plain request."""
        assert self._parser is not None
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            return self._refuse_the_rest()
        lines = [b"%b: %b\r\n" % each for each in self._headers if each[0].lower() != b"upgrade"]
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, b"".join(lines))
        self._parser = httptools.HttpRequestParser(self)
        # Not at once, or a stream of such requests would nest these calls without end.
        self.transport.pause_reading()
        self._loop.call_soon(self._read_again, head + rest)
        return None

    def _read_again(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self.data_received(data)

    def _refuse_the_rest(self) -> None:
        self._parser, broken, self._arriving = None, self._arriving, None
        if broken is None:
            self._enqueue(broken := Exchange(self.transport, {}))
        broken.end_body(NOT_HTTP)
        if broken.ended:
            self.transport.close()

    def _enqueue(self, exchange: Exchange) -> None:
        self._unanswered.append(exchange)
        if self.task is None:
            self.task = self._loop.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            while self._unanswered and not self.transport.is_closing():
                exchange = self._unanswered[0]
                if not self._writable:  # the client has yet to read the last answer
                    exchange.set_writable(False)
                    limit = self._loop.call_later(HEADER_SECONDS, self.transport.abort)
                    try:
                        await exchange.until_writable()
                    finally:
                        limit.cancel()
                await self._handle(exchange)
                self._unanswered.popleft()
                if self.transport.is_closing():
                    break
                if not exchange.keeps_alive and exchange is not self._arriving:
                    self.transport.close()
                elif len(self._unanswered) < 2:
                    self._early_bytes = 0
                    self.transport.resume_reading()
        finally:
            self.task = None
            seconds = LINGER_SECONDS if self._arriving else HEADER_SECONDS
            self._idle_until = self._loop.time() + seconds
            if self._arriving and self in self._open:
                self._timer.cancel()
                self._end_if_idle()

    def _end_if_idle(self) -> None:
        """One timer serves all of a connection's requests, and is moved only when it rings."""
        now = self._loop.time()
        if self.task is None and now >= self._idle_until:
            self.transport.abort()
        else:
            seconds = HEADER_SECONDS if self.task else self._idle_until - now
            self._timer = self._loop.call_later(seconds, self._end_if_idle)


class HttpServer:
    def __init__(self, handle: Handler) -> None:
        """`handle` must end the exchange, or cut it. It is cancelled if the client leaves."""
        self._handle = handle
        self._connections: set[_Connection] = set()
        self._listener: asyncio.Server | None = None

    async def listen(self, address: Address, tls: ssl.SSLContext | None) -> Address:
        with naming_the_cause(address):
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: _Connection(self._handle, self._connections),
                *address,
                ssl=tls,
                backlog=4096,
            )
        return Address(address.host, self._listener.sockets[0].getsockname()[1])

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.close()

    async def stop(self) -> None:
        """Requests have had their time by now."""
        tasks = [each.task for each in self._connections if each.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for connection in list(self._connections):
            connection.transport.close()
        await asyncio.sleep(0)  # for the last of their replies
        for connection in list(self._connections):
            connection.transport.abort()
        await asyncio.sleep(0)
