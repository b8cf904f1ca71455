"""The traffic port."""

import asyncio
import logging
from collections.abc import Mapping

import msgspec

from kvhome.edge.body import read_body
from kvhome.edge.cors import Cors, is_preflight
from kvhome.edge.http_errors import error_body
from kvhome.edge.http_exchange import Exchange
from kvhome.edge.http_reply import pass_on
from kvhome.edge.labels import REQUEST_ID, request_id
from kvhome.errors import Refusal
from kvhome.request.router import Router
from kvhome.request.routes import Goes, find_route
from kvhome.scheduling.request import Request

log = logging.getLogger(__name__)


class HttpEdge:
    def __init__(self, router: Router, cors: Cors) -> None:
        self._router, self._cors = router, cors
        self.ready = True

    async def handle(self, http: Exchange) -> None:
        http.headers[REQUEST_ID] = id = request_id(http.headers)
        http.reply_headers = self._cors.headers(http.headers) | {REQUEST_ID: id}
        http.keeps_alive &= self.ready
        try:
            await self._serve(http)
        except Refusal as refusal:
            _refuse(http, refusal)
        except asyncio.CancelledError:
            http.cut()
            raise
        except Exception:
            log.exception("a request failed", extra={"facts": {"request_id": id}})
            _refuse(http, Refusal(500, "Internal error."))

    async def _serve(self, http: Exchange) -> None:
        if http.fault:
            raise Refusal(400, http.fault)
        if http.method != "POST" and self._answers_itself(http):
            return None
        router, route = self._router, find_route(http.method, http.path)
        with router.admit(http.headers) as request:
            if route.goes is Goes.NOWHERE:
                return _answer(http, 200, router.models(request, route.name), {})
            await router.read(request, route, await self._body(http, request), http.query)
            return await pass_on(http, router, request)

    async def _body(self, http: Exchange, request: Request) -> bytes:
        if (body := http.whole_body()) is None:
            return await read_body(http.body(), self._router, request)
        self._router.hold(request, len(body))
        return body

    def _answers_itself(self, http: Exchange) -> bool:
        if http.method == "OPTIONS" and is_preflight(http.headers):
            if "access-control-allow-origin" not in http.reply_headers:
                raise Refusal(403, "This origin is not among the router's --allow-origin.")
            http.start(204, {})
            http.end()
        elif http.method in ("GET", "HEAD") and http.path in ("/healthz", "/readyz"):
            if http.path == "/readyz" and not self.ready:
                raise Refusal(503, "This replica is shutting down.")
            http.answer(200, {"content-type": "text/plain; charset=utf-8"}, b"ok\n")
        return http.ended


def _refuse(http: Exchange, refusal: Refusal) -> None:
    if http.started:
        http.cut()
    else:
        _answer(http, refusal.status, error_body(http.path, refusal), refusal.headers)


def _answer(http: Exchange, status: int, content: object, headers: Mapping[str, str]) -> None:
    as_json = {"content-type": "application/json; charset=utf-8"}
    http.answer(status, {**headers, **as_json}, msgspec.json.encode(content))
