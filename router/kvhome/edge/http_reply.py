"""Passes an engine's reply to an HTTP client."""

import asyncio
from contextlib import AbstractAsyncContextManager, suppress

from aiohttp import web

from kvhome.edge.http_errors import error_event
from kvhome.edge.labels import labels
from kvhome.engines.client import HOP_HEADERS
from kvhome.errors import Refusal
from kvhome.request.response import ResponseStream, Shortcut

# With this much unsent, events go by `response.write`, which waits for the client.
MAX_UNSENT_BYTES = 64 * 1024


async def pass_on(
    http: web.Request, forwarding: AbstractAsyncContextManager[ResponseStream]
) -> web.StreamResponse:
    response, transport = web.StreamResponse(), http.transport
    if transport is None:  # the client has left
        return response
    try:
        async with forwarding as stream:
            response.set_status(stream.status)
            response.headers.update(
                {k: v for k, v in stream.headers.items() if k not in HOP_HEADERS}
            )
            response.headers.update(labels(stream.attempt.request, stream.attempt))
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
        with suppress(ConnectionError):
            if stream.streamed:
                await response.write(error_event(http.path, refusal))
        transport.close()
    except asyncio.CancelledError:
        transport.abort()
        raise
    return response


def _shortcut(transport: asyncio.Transport) -> Shortcut:
    def write(chunk: bytes) -> bool:
        if transport.is_closing() or transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        return True

    return write
