"""Keeps a stream's connection open through a long wait in the queue.

An early 200 would lose the status and the node's headers, and SDKs do not retry an error inside a
stream. So nothing is sent until proxies are about to drop the connection.
"""

import asyncio

from kvhome.edge.http_exchange import Exchange
from kvhome.plumbing import clock
from kvhome.prompt.api import Api
from kvhome.scheduling.request import Request

# Proxies and load balancers drop a connection that has been idle for 60 s.
SILENT_SECONDS = 50
KEEP_ALIVE_SECONDS = 10
PING = b'event: ping\ndata: {"type": "ping"}\n\n'
COMMENT = b": keep-alive\n\n"


class KeepAlive:
    """Does nothing unless the request is a stream that has had to wait."""

    def __init__(self, http: Exchange, request: Request) -> None:
        self._http, self._request = http, request
        self._timer: asyncio.TimerHandle | None = None
        if request.parsed and request.parsed.streamed:
            request.on_wait = self._start

    def stop(self) -> None:
        self._request.on_wait = None
        if self._timer:
            self._timer.cancel()

    def _start(self) -> None:
        if self._timer is None:
            self._send_after(self._request.arrived_at + SILENT_SECONDS - clock.now())

    def _send_after(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._send)

    def _send(self) -> None:
        http = self._http
        if not http.started:
            http.start(200, {"content-type": "text/event-stream", "cache-control": "no-cache"})
        http.write(PING if _takes_pings(http) else COMMENT)
        self._send_after(KEEP_ALIVE_SECONDS)


def _takes_pings(http: Exchange) -> bool:
    """Only Messages has such an event, and on Responses OpenAI's SDK fails on one.

    But Codex skips events that it does not know, and hangs up after 300 s of mere comments.
    """
    is_codex = "codex" in http.headers.get("user-agent", "").lower()
    return http.path == Api.MESSAGES.path or (http.path == Api.RESPONSES.path and is_codex)
