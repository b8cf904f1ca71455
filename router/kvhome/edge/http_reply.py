"""Passes an engine's reply to an HTTP client."""

import asyncio
from contextlib import suppress

from aiohttp import web

from kvhome.edge.http_errors import error_event
from kvhome.edge.keep_alive import KeepAlive
from kvhome.edge.labels import labels
from kvhome.engines.client import HOP_HEADERS
from kvhome.errors import Full, Refusal
from kvhome.prompt.client_id import CLAUDE_CODE_SESSION
from kvhome.request.response import Shortcut
from kvhome.request.router import Router
from kvhome.scheduling.request import Request

# With this much unsent, events go by `response.write`, which waits for the client.
MAX_UNSENT_BYTES = 64 * 1024


async def pass_on(http: web.Request, router: Router, request: Request) -> web.StreamResponse:
    response, transport = web.StreamResponse(), http.transport
    if transport is None:  # the client has left
        return response
    waits = router.scheduler.queue.waits
    keep_alive = KeepAlive(
        http, response, request, lambda: request in waits or bool(request.wait_reason)
    )
    try:
        async with router.forward(request) as stream:
            keep_alive.stop()
            if not response.prepared:
                response.set_status(stream.status)
                response.headers.update({k: v for k, v in stream.headers.items() if _is_passed(k)})
                response.headers.update(labels(request, stream.attempt))
            elif not stream.streamed:  # an error, for which it is too late to be the status
                raise await stream.as_refusal()
            with suppress(ConnectionError):
                await response.prepare(http)
                chunked = "transfer-encoding" in response.headers
                async for chunk in stream.chunks(_shortcut(transport) if chunked else None):
                    await response.write(chunk)
    except Refusal as refusal:
        if not response.prepared:
            raise
        # Without its last chunk, no client can take the partial text for the whole answer.
        if transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            transport.abort()
        # Claude Code retries a bare cut as a stream. After three error events it stops streaming,
        # and then nothing keeps its connection open.
        bare_cut = isinstance(refusal, Full) and CLAUDE_CODE_SESSION in http.headers
        with suppress(ConnectionError):
            if response.content_type == "text/event-stream" and not bare_cut:
                await response.write(error_event(http.path, refusal))
        transport.close()
        if not request.responded:
            router.count_refusal(refusal, request)
    except asyncio.CancelledError:
        transport.abort()
        raise
    finally:
        keep_alive.stop()
    return response


def _is_passed(header: str) -> bool:
    """Engines allow every origin, and it is for the router's operator to say which are."""
    return header not in HOP_HEADERS and not header.startswith("access-control-")


def _shortcut(transport: asyncio.Transport) -> Shortcut:
    def write(chunk: bytes) -> bool:
        if transport.is_closing() or transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        return True

    return write
