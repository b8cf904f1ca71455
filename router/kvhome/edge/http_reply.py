"""Passes an engine's reply to an HTTP client."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

from aiohttp import web

from kvhome.edge.http_errors import error_event
from kvhome.engines.client import HOP_HEADERS
from kvhome.errors import Refusal
from kvhome.request.response import Answer, Shortcut

# With this much unsent, events go by `response.write`, which waits for the client.
MAX_UNSENT_BYTES = 64 * 1024


async def pass_on(
    request: web.Request,
    answering: AbstractAsyncContextManager[Answer],
    labels: Callable[[Answer], dict[str, str]],
) -> web.StreamResponse:
    response, transport, streamed = web.StreamResponse(), request.transport, False
    if transport is None:  # the client has left
        return response
    try:
        async with answering as answer:
            reply, streamed = answer.reply, answer.reply.streamed
            response.set_status(reply.status)
            response.headers.update(
                {k: v for k, v in reply.headers.items() if k not in HOP_HEADERS}
            )
            response.headers.update(labels(answer))
            with suppress(ConnectionError):
                await response.prepare(request)
                chunked = "transfer-encoding" in response.headers
                async for chunk in answer.chunks(_shortcut(transport) if chunked else None):
                    await response.write(chunk)
    except Refusal as refusal:
        if not response.prepared:
            raise
        # Without its last chunk, no client can take the partial text for the whole answer.
        with suppress(ConnectionError):
            if streamed and transport.get_write_buffer_size() < MAX_UNSENT_BYTES:
                await response.write(error_event(request.path, refusal))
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
