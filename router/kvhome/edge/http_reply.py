"""Passes an engine's reply to an HTTP client."""

from kvhome.edge.http_errors import error_event
from kvhome.edge.http_exchange import Exchange
from kvhome.edge.keep_alive import KeepAlive
from kvhome.edge.labels import labels
from kvhome.engines.client import HOP_HEADERS
from kvhome.errors import Full, Refusal
from kvhome.prompt.client_id import CLAUDE_CODE_SESSION
from kvhome.request.router import Router
from kvhome.scheduling.request import Request


async def pass_on(http: Exchange, router: Router, request: Request) -> None:
    keep_alive, streamed = KeepAlive(http, request), True
    try:
        async with router.forward(request) as stream:
            keep_alive.stop()
            if not http.started:
                # Engines allow every origin, and it is for the router's operator to say which are.
                headers = {
                    name: value
                    for name, value in stream.headers.items()
                    if name not in HOP_HEADERS and not name.startswith("access-control-")
                }
                streamed = stream.streamed
                http.start(stream.status, headers | labels(request, stream.attempt))
                if stream.is_edited:  # so its first chunk may be held back
                    http.flush()
            elif not stream.streamed:  # an error, for which it is too late to be the status
                raise await stream.as_refusal()
            async for chunk in stream.chunks(http.write_if_free if http.is_chunked else None):
                http.write(chunk, stream.is_all_read)
                await http.until_writable()
            http.end()
            stream.attempt.awaiting_client = True
            await http.until_sent()
    except Refusal as refusal:
        if not http.started:
            raise
        # Claude Code retries a bare cut as a stream. After three error events it stops streaming,
        # and then nothing keeps its connection open.
        if streamed and not (isinstance(refusal, Full) and CLAUDE_CODE_SESSION in http.headers):
            http.write(error_event(http.path, refusal))
        http.cut()
        if not request.responded:
            router.count_refusal(refusal, request)
    finally:
        keep_alive.stop()
