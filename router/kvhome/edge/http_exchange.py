"""One HTTP request as it arrives, and its response as it goes."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus

import httptools

from kvhome.errors import Refusal

# A usual body arrives whole, without pausing its socket.
MAX_UNREAD_BYTES = 2**20
# With this much unsent, a response waits for its client.
MAX_UNSENT_BYTES = 64 * 1024
PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Exchange:
    def __init__(self, transport: asyncio.Transport, headers: dict[str, str]) -> None:
        """`headers` has lower-case names."""
        self._transport, self.headers = transport, headers
        # The path and the query are still percent-encoded.
        self.method = self.path = self.query = ""
        # Whether the connection may take another request. Only HTTP/1.1 has chunks.
        self.keeps_alive = self._has_chunks = False
        # Why the request cannot be read, if it cannot.
        self.fault: str | None = None
        self._unread: list[bytes] = []
        self._unread_bytes, self._body_ended = 0, False
        # What any response to it is to have.
        self.reply_headers: dict[str, str] = {}
        self.started = self.ended = self.is_chunked = False
        self._writable = True
        # What is to go with the next write, since each one is a system call and wakes the client.
        self._unsent = b""
        # For the body to arrive, or for the client to read.
        self._waiter: asyncio.Future[None] | None = None

    def set_line(self, method: bytes, target: bytes, version: str) -> None:
        url = httptools.parse_url(target)
        self.method, self.path = method.decode(), (url.path or b"/").decode("latin-1")
        self.query = url.query.decode(errors="surrogateescape") if url.query else ""
        self.keeps_alive = self._has_chunks = version == "1.1"

    def receive(self, piece: bytes) -> None:
        if not self.ended:
            self._unread.append(piece)
            self._unread_bytes += len(piece)
            if self._unread_bytes > MAX_UNREAD_BYTES:
                self._transport.pause_reading()
            self._wake()

    def end_body(self, fault: str | None = None) -> None:
        self._body_ended, self.fault = True, fault
        self.keeps_alive &= fault is None
        self._wake()

    def whole_body(self) -> bytes | None:
        """If all of it has come already, and it is not compressed. No copy is left here."""
        if not self._body_ended or "content-encoding" in self.headers:
            return None
        return b"".join(self._take())

    async def body(self) -> AsyncIterator[bytes]:
        if self.headers.get("expect", "").lower() == "100-continue" and self._has_chunks:
            del self.headers["expect"]
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while self._unread or not self._body_ended:
            if not self._unread:
                await self._wait()
            for piece in self._take():
                yield piece
        if self.fault:
            raise Refusal(400, self.fault)

    def start(self, status: int, headers: Mapping[str, str]) -> None:
        """The head goes with the first of the body, or with a `flush`."""
        headers = {**headers, **self.reply_headers}
        if "content-length" not in headers and status not in (204, 304):
            self.is_chunked = self._has_chunks
            self.keeps_alive &= self.is_chunked
            if self.is_chunked:
                headers["transfer-encoding"] = "chunked"
        # A client that was never told to go on may or may not send its body.
        self.keeps_alive &= self._body_ended or "expect" not in self.headers
        if not self.keeps_alive:
            headers["connection"] = "close"
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        head = f"HTTP/1.1 {status} {PHRASES.get(status, '')}\r\n{lines}\r\n"
        self.started, self._unsent = True, head.encode("latin-1", "replace")

    def write(self, chunk: bytes, is_last: bool = False) -> None:
        """The last one goes with `end` or `cut`, which must follow."""
        self._unsent += b"%x\r\n%b\r\n" % (len(chunk), chunk) if self.is_chunked else chunk
        if not is_last:
            self.flush()

    def write_if_free(self, chunk: bytes) -> bool:
        """For a chunked response. This is all that most events of a stream meet on their way."""
        if free := self._writable and not (self._unsent or self._transport.is_closing()):
            self._transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        return free

    async def until_writable(self) -> None:
        while not self._writable:
            await self._wait()

    async def until_sent(self) -> None:
        """Until the kernel has all of it, after which not even an exit cuts it short."""
        if self._transport.get_write_buffer_size():
            self._transport.set_write_buffer_limits(1, 0)
            await self.until_writable()
            if not self._transport.is_closing():
                self._transport.set_write_buffer_limits(MAX_UNSENT_BYTES)

    def set_writable(self, writable: bool) -> None:
        self._writable = writable
        self._wake()

    def end(self) -> None:
        self.ended = True
        self._take()
        self._unsent += b"0\r\n\r\n" * self.is_chunked
        self.flush()

    def answer(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        self.start(status, {**headers, "content-length": str(len(body))})
        if self.method != "HEAD":
            self.write(body)
        self.end()

    def cut(self) -> None:
        """Without its last chunk, no client can take a part of a response for the whole."""
        self.flush()
        if self._writable:
            self._transport.close()
        else:
            self._transport.abort()

    def flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def _take(self) -> list[bytes]:
        if self._unread_bytes > MAX_UNREAD_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        pieces, self._unread, self._unread_bytes = self._unread, [], 0
        return pieces

    async def _wait(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
