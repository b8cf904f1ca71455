"""The traffic port."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import cast

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError

from kvhome.edge.body import read_body
from kvhome.edge.cors import Cors, is_preflight
from kvhome.edge.http_reply import HttpReply
from kvhome.edge.http_server import CONTINUE, MAX_HEAD_BYTES, NOT_HTTP
from kvhome.edge.labels import REQUEST_ID, request_id
from kvhome.errors import INTERNAL_ERROR, Refusal
from kvhome.plumbing.headers import add_header
from kvhome.request.router import Router
from kvhome.request.routes import Goes, Route, WrongMethod, find_route
from kvhome.scheduling.request import Request

log = logging.getLogger(__name__)

CLIENT_LEFT = (ConnectionError,)
INSIGHTS = "/insights"
# It is given the request, its path after `INSIGHTS`, and its headers.
InsightsHandler = Callable[[web.BaseRequest, str, dict[str, str]], Awaitable[web.Response]]


class HttpEdge:
    def __init__(self, router: Router, cors: Cors, insights: InsightsHandler | None) -> None:
        self._router, self._cors, self._insights = router, cors, insights
        self.ready = True

    async def handle(self, http: web.BaseRequest, may_keep_alive: bool) -> web.StreamResponse:
        headers = self._headers_of(http)
        headers[REQUEST_ID] = id = request_id(headers)
        own_headers = self._cors.headers(headers) | {REQUEST_ID: id}
        reply = HttpReply(http, own_headers, may_keep_alive and self.ready)
        try:
            await self._serve(http, headers, reply)
        except Refusal as refusal:
            await reply.refuse(refusal)
        except CLIENT_LEFT:
            reply.cut()
        except asyncio.CancelledError:
            reply.cut()
            raise
        except Exception:
            log.exception("a request failed", extra={"facts": {"request_id": id}})
            await reply.refuse(Refusal(500, INTERNAL_ERROR))
        return reply.response

    async def _serve(
        self, http: web.BaseRequest, headers: dict[str, str], reply: HttpReply
    ) -> None:
        router, path = self._router, http.rel_url.raw_path
        if sum(len(name) + len(value) for name, value in http.raw_headers) > MAX_HEAD_BYTES:
            raise Refusal(400, NOT_HTTP)
        if http.method == "OPTIONS" and is_preflight(headers):
            return self._answer_preflight(headers, reply)
        if path in ("/healthz", "/readyz"):
            return self._answer_health(http.method, path, reply)
        if self._insights and (path == INSIGHTS or path.startswith(f"{INSIGHTS}/")):
            page = await self._insights(http, path.removeprefix(INSIGHTS), headers)
            return reply.answer(page.status, page.headers, cast(bytes, page.body or b""))

        route = self._route_of(http, headers)
        with router.admit(headers, CLIENT_LEFT, route=route) as request:
            if route.goes is Goes.NOWHERE:
                request.status = 200
                models = router.models(request, route.name)
                return reply.answer_json(200, models, request.rate_headers())
            query = http.rel_url.raw_query_string
            await router.read(request, route, await self._body(http, request), query)
            return await reply.forward(router, request)

    def _route_of(self, http: web.BaseRequest, headers: dict[str, str]) -> Route:
        try:
            return find_route(http.method, http.rel_url.raw_path)
        except Refusal as refusal:
            # Browsers and probes ask for all sorts of paths. A POST is a misdirected client.
            if http.method == "POST":
                self._router.count_unknown(refusal, headers)
            raise

    def _headers_of(self, http: web.BaseRequest) -> dict[str, str]:
        headers: dict[str, str] = {}
        for name, value in http.headers.items():
            add_header(headers, name.lower(), value)
        # A gateway may add its own after a client's, so only the last is believed.
        if (tenant_header := self._router.tenants.header) in headers:
            headers[tenant_header] = http.headers.getall(tenant_header)[-1]
        return headers

    async def _body(self, http: web.BaseRequest, request: Request) -> bytes:
        """Unlike `http.read`, this leaves no copy behind for as long as the stream lasts."""
        content = http.content
        try:
            if content.is_eof() and "content-encoding" not in request.headers:
                body = content.read_nowait()
                self._router.hold(request, len(body))
                return body
            return await read_body(_chunks(http), self._router, request)
        except (web.RequestPayloadError, HttpProcessingError):
            raise Refusal(400, NOT_HTTP) from None

    def _answer_preflight(self, headers: dict[str, str], reply: HttpReply) -> None:
        if "access-control-allow-origin" not in self._cors.headers(headers):
            raise Refusal(403, "This origin is not among the router's --allow-origin.")
        reply.answer(204, {}, b"")

    def _answer_health(self, method: str, path: str, reply: HttpReply) -> None:
        if method not in ("GET", "HEAD"):
            raise WrongMethod(["GET", "HEAD"])
        if path == "/readyz" and not self.ready:
            raise Refusal(503, "This replica is shutting down.")
        reply.answer(200, {"content-type": "text/plain; charset=utf-8"}, b"ok\n")


async def _chunks(http: web.BaseRequest) -> AsyncIterator[bytes]:
    """A client that asks whether to send its body is told to only once the body is wanted."""
    is_asking = http.headers.get("expect", "").lower() == "100-continue"
    if is_asking and http.transport and http.version >= HttpVersion11:
        http.transport.write(CONTINUE)
    async for chunk in http.content.iter_any():
        yield chunk
