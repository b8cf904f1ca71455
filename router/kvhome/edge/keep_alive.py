"""Keeps a stream's connection open through a long wait in the queue.

An early 200 would lose the status and the node's headers, and SDKs do not retry an error inside a
stream. So nothing is sent until proxies are about to drop the connection.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from kvhome.plumbing import clock
from kvhome.prompt.api import Api
from kvhome.scheduling.request import Request

# Proxies and load balancers drop a connection that has been idle for 60 s.
SILENT_SECONDS = 50
KEEP_ALIVE_SECONDS = 10
PING = b'event: ping\ndata: {"type": "ping"}\n\n'
COMMENT = b": keep-alive\n\n"


class KeepAlive:
    def __init__(
        self,
        http: web.Request,
        response: web.StreamResponse,
        request: Request,
        has_waited: Callable[[], bool],
    ) -> None:
        self._http, self._response, self._has_waited = http, response, has_waited
        self._pending: asyncio.TimerHandle | asyncio.Task[None] | None = None
        if request.parsed and request.parsed.streamed:
            seconds = request.arrived_at + SILENT_SECONDS - clock.now()
            self._pending = asyncio.get_running_loop().call_later(seconds, self._start)

    def stop(self) -> None:
        if self._pending:
            self._pending.cancel()
            self._pending = None

    def _start(self) -> None:
        if self._has_waited():
            self._pending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        self._response.headers.update(
            {"content-type": "text/event-stream", "cache-control": "no-cache"}
        )
        with suppress(ConnectionError):
            await self._response.prepare(self._http)
            while True:
                await self._response.write(PING if _takes_pings(self._http) else COMMENT)
                await asyncio.sleep(KEEP_ALIVE_SECONDS)


def _takes_pings(http: web.Request) -> bool:
    """Only Messages has such an event, and on Responses OpenAI's SDK fails on one.

    But Codex skips events that it does not know, and hangs up after 300 s of mere comments.
    """
    is_codex = "codex" in http.headers.get("user-agent", "").lower()
    return http.path == Api.MESSAGES.path or (http.path == Api.RESPONSES.path and is_codex)
