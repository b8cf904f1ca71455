"""The traffic port. Only the routes named here reach an engine: never its admin or debug routes."""

from functools import partial

from aiohttp import web

from kvhome.edge.http_body import read_body
from kvhome.edge.http_errors import shaped_errors
from kvhome.edge.http_reply import pass_on
from kvhome.edge.labels import REQUEST_ID, labels, node_labels, request_id
from kvhome.errors import Refusal
from kvhome.placement.decision import Reason
from kvhome.prompt.api import Api
from kvhome.request.admission import Ticket
from kvhome.request.errand import Chooser, by_load, forward_errand
from kvhome.request.response import Answer
from kvhome.request.router import Router

ROUTED_BY_LOAD = (
    *("/v1/embeddings", "/v1/messages/count_tokens", "/tokenize", "/detokenize"),
    *("/v1/score", "/v1/rerank", "/v2/rerank"),
)

_ID = web.RequestKey(REQUEST_ID, str)


class HttpEdge:
    def __init__(self, router: Router) -> None:
        self._router = router
        self.ready = True
        self.app = app = web.Application(middlewares=[shaped_errors])
        app.on_response_prepare.append(self._finish_headers)
        app.add_routes(
            [
                *(web.post(api.path, partial(self._turn, api)) for api in Api),
                *(web.post(path, self._by_load) for path in ROUTED_BY_LOAD),
                web.get(r"/v1/responses/{id:[\w-]+}", self._stored, allow_head=False),
                web.post(r"/v1/responses/{id:[\w-]+}/cancel", self._stored),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{id:.+}", self._model),
                web.get("/healthz", self._healthz),
                web.get("/readyz", self._readyz),
            ]
        )

    async def _turn(self, api: Api, request: web.Request) -> web.StreamResponse:
        router, query = self._router, request.rel_url.raw_query_string
        with router.admission.admit(_headers(request)) as ticket:
            turn = await router.begin(ticket, api, await read_body(request, ticket), query)
            return await pass_on(request, router.forward(turn), _turn_labels)

    async def _by_load(self, request: web.Request) -> web.StreamResponse:
        router = self._router
        with router.admission.admit(_headers(request)) as ticket:
            body, choose = await by_load(router, ticket, await read_body(request, ticket))
            return await self._errand(request, ticket, body, Reason.LOAD, choose)

    async def _stored(self, request: web.Request) -> web.StreamResponse:
        with self._router.admission.admit(_headers(request)) as ticket:
            response = ticket.tenant.key.hash("response", request.match_info["id"])
            await self._router.await_stored_response(response)
            keeper = partial(self._router.placer.keeper, response)
            return await self._errand(request, ticket, b"", Reason.PINNED, lambda n: keeper(n)[0])

    async def _errand(
        self, request: web.Request, ticket: Ticket, body: bytes, reason: Reason, choose: Chooser
    ) -> web.StreamResponse:
        def said(answer: Answer) -> dict[str, str]:
            return node_labels(answer.watch.node, reason)

        target = request.rel_url.raw_path_qs
        answering = forward_errand(self._router, ticket, request.method, target, body, choose)
        return await pass_on(request, answering, said)

    async def _models(self, request: web.Request) -> web.Response:
        with self._router.admission.admit(_headers(request)):
            models = self._router.placer.models()
            return web.json_response({"object": "list", "data": list(models.values())})

    async def _model(self, request: web.Request) -> web.Response:
        placer, name = self._router.placer, request.match_info["id"]
        with self._router.admission.admit(_headers(request)):
            if name not in (models := placer.models()):
                raise placer.unknown_model()
            return web.json_response(models[name])

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, request: web.Request) -> web.Response:
        if not self.ready:
            raise Refusal(503, "This replica is shutting down.")
        return web.Response(text="ok\n")

    async def _finish_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers[REQUEST_ID] = _request_id(request)
        if not self.ready:
            response.force_close()
            response.headers["connection"] = "close"


def _turn_labels(answer: Answer) -> dict[str, str]:
    assert answer.flight is not None
    return labels(answer.flight.decision)


def _request_id(request: web.Request) -> str:
    if _ID not in request:
        request[_ID] = request_id(request.headers)
    return request[_ID]


def _headers(request: web.Request) -> dict[str, str]:
    headers = {name.lower(): value for name, value in request.headers.items()}
    headers[REQUEST_ID] = _request_id(request)
    return headers
