"""The traffic port's listener, and its limits on a request's head."""

import asyncio
import ssl

from aiohttp import web

from kvhome.edge.http_errors import error_body
from kvhome.errors import Refusal
from kvhome.plumbing.address import Address, naming_the_cause

# Room for a large JWT.
MAX_HEADER_BYTES = 32 * 1024
MAX_HEADERS = 128
# All of them together. They are kept for as long as their request lasts.
MAX_HEAD_BYTES = 64 * 1024
# To send a request's headers, or to send none. Load balancers keep a connection for 60 s.
HEADER_SECONDS = 75
# A usual body arrives whole, without pausing its socket.
READ_BUFFER_BYTES = 2**20
NOT_HTTP = (
    f"The request is not valid HTTP, or has over {MAX_HEADERS} headers, "
    f"or one over {MAX_HEADER_BYTES // 1024} KiB, or over {MAX_HEAD_BYTES // 1024} KiB of them."
)


class _Connection(web.RequestHandler):
    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        """aiohttp limits each header and their number, but not their sum."""
        super().data_received(data)
        awaits_request = self._waiter is not None and not self._waiter.done()
        self._head_bytes = self._head_bytes + len(data) if awaits_request else 0
        if self._head_bytes > MAX_HEAD_BYTES:
            self.force_close()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own answer quotes the bytes that it could not parse."""
        if status == 400:
            refusal = Refusal(status, NOT_HTTP)
        else:
            super().handle_error(request, status, exc)  # logs it
            refusal = Refusal(status, "Internal error.")
        response = web.json_response(error_body(request.path, refusal), status=refusal.status)
        response.force_close()
        return response


class HttpServer:
    def __init__(self, app: web.Application) -> None:
        # Requests have had their time when `stop` is called.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        self._listener: asyncio.Server | None = None

    async def listen(self, address: Address, tls: ssl.SSLContext | None) -> Address:
        await self._runner.setup()
        loop, server = asyncio.get_running_loop(), self._runner.server
        assert server is not None

        def connection() -> _Connection:
            return _Connection(
                server,
                loop=loop,
                access_log=None,  # type: ignore[arg-type]
                keepalive_timeout=HEADER_SECONDS,
                max_field_size=MAX_HEADER_BYTES,
                max_headers=MAX_HEADERS,
                read_bufsize=READ_BUFFER_BYTES,
                auto_decompress=False,  # which it would do before the key had been checked
            )

        with naming_the_cause(address):
            self._listener = await loop.create_server(connection, *address, ssl=tls, backlog=4096)
        return Address(address.host, self._listener.sockets[0].getsockname()[1])

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.close()

    async def stop(self) -> None:
        await self._runner.cleanup()
