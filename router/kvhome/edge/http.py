"""The traffic port."""

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from kvhome.edge.body import MISMATCH, read_body
from kvhome.edge.cors import Cors, is_preflight
from kvhome.edge.http_errors import shaped_errors
from kvhome.edge.http_reply import pass_on
from kvhome.edge.http_server import MAX_HEAD_BYTES, NOT_HTTP
from kvhome.edge.labels import REQUEST_ID, request_id
from kvhome.errors import Refusal
from kvhome.request.router import Router
from kvhome.request.routes import Goes, find_route
from kvhome.scheduling.request import Request

_ID = web.RequestKey(REQUEST_ID, str)


class HttpEdge:
    def __init__(self, router: Router, cors: Cors) -> None:
        self._router, self._cors = router, cors
        self.ready = True
        self.app = app = web.Application(middlewares=[shaped_errors])
        app.on_response_prepare.append(self._finish_headers)
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/readyz", self._readyz)
        app.router.add_route("*", "/{path:(?s:.*)}", self._serve)

    async def _serve(self, http: web.Request) -> web.StreamResponse:
        if http.method == "OPTIONS" and is_preflight(http.headers):
            if "access-control-allow-origin" not in self._cors.headers(http.headers):
                raise Refusal(403, "This origin is not among the router's --allow-origin.")
            return web.Response(status=204)
        router, route = self._router, find_route(http.method, http.rel_url.raw_path)
        headers = {name.lower(): value for name, value in http.headers.items()}
        if sum(len(name) + len(value) for name, value in http.raw_headers) > MAX_HEAD_BYTES:
            raise Refusal(400, NOT_HTTP)
        with router.admit(headers | {REQUEST_ID: _request_id(http)}) as request:
            if route.goes is Goes.NOWHERE:
                return web.json_response(router.models(request, route.name))
            query = http.rel_url.raw_query_string
            await router.read(request, route, await _body(http, router, request), query)
            return await pass_on(http, router, request)

    async def _healthz(self, http: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, http: web.Request) -> web.Response:
        if not self.ready:
            raise Refusal(503, "This replica is shutting down.")
        return web.Response(text="ok\n")

    async def _finish_headers(self, http: web.Request, response: web.StreamResponse) -> None:
        response.headers[REQUEST_ID] = _request_id(http)
        response.headers.update(self._cors.headers(http.headers))
        if not self.ready:
            response.force_close()
            response.headers["connection"] = "close"


async def _body(http: web.Request, router: Router, request: Request) -> bytes:
    """Unlike `http.read`, this leaves no copy behind for as long as the stream lasts."""
    try:
        return await read_body(http.content.iter_any(), router, request)
    except (web.RequestPayloadError, HttpProcessingError):
        raise Refusal(400, MISMATCH) from None


def _request_id(http: web.Request) -> str:
    if _ID not in http:
        http[_ID] = request_id(http.headers)
    return http[_ID]
