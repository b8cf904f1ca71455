"""The traffic port. Only the routes named here reach an engine: never its admin or debug routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from kvhome.edge.http_errors import shaped_errors
from kvhome.edge.labels import REQUEST_ID, labels, request_id
from kvhome.engines.attempts import Attempts
from kvhome.engines.client import EngineError, Reply
from kvhome.errors import Refusal
from kvhome.placement.decision import Reason
from kvhome.placement.node import Node
from kvhome.prompt.api import Api
from kvhome.prompt.body import MAX_BODY_BYTES, Addressed, decode
from kvhome.prompt.call import Call
from kvhome.turn import Router

ROUTED_BY_LOAD = (
    *("/v1/embeddings", "/v1/messages/count_tokens", "/tokenize", "/detokenize"),
    *("/v1/score", "/v1/rerank", "/v2/rerank"),
)


class HttpEdge:
    def __init__(self, router: Router) -> None:
        self._router = router
        self.ready = True
        self.app = web.Application(middlewares=[shaped_errors], client_max_size=MAX_BODY_BYTES)
        self.app.on_response_prepare.append(self._add_request_id)
        self.app.add_routes(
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
        query = request.rel_url.raw_query_string
        turn = self._router.begin(Call(api, await request.read(), _headers(request), query))
        async with self._router.forward(turn) as answer:
            return await _pass_on(request, answer.reply, answer.chunks, labels(answer.decision))

    async def _by_load(self, request: web.Request) -> web.StreamResponse:
        model = decode(await request.read(), Addressed).model
        return await self._plain(request, Reason.LOAD, partial(self._router.placer.idlest, model))

    async def _stored(self, request: web.Request) -> web.StreamResponse:
        response = self._router.key.hash("response", request.match_info["id"])
        keeper = self._router.placer.keeper
        return await self._plain(request, Reason.PINNED, lambda tried: keeper(response, tried)[0])

    async def _plain(
        self, request: web.Request, reason: Reason, choose: Callable[[list[Node]], Node]
    ) -> web.StreamResponse:
        """Forwards a request that has no prompt to remember."""
        send, body, attempts = self._router.engines.send, await request.read(), Attempts()
        while True:
            node = choose(attempts.tried)
            url = node.url + request.rel_url.raw_path_qs
            with attempts.on(node), node.ledger.errand():
                async with send(request.method, url, _headers(request), body or None) as reply:
                    attempts.answered = True
                    said = {"x-kvhome-node": node.name, "x-kvhome-reason": reason.value}
                    return await _pass_on(request, reply, reply.chunks(), said)

    async def _models(self, request: web.Request) -> web.Response:
        models = self._router.placer.models()
        return web.json_response({"object": "list", "data": list(models.values())})

    async def _model(self, request: web.Request) -> web.Response:
        placer, name = self._router.placer, request.match_info["id"]
        if name not in (models := placer.models()):
            raise placer.unknown_model()
        return web.json_response(models[name])

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, request: web.Request) -> web.Response:
        if not self.ready:
            raise Refusal(503, "This replica is shutting down.")
        return web.Response(text="ok\n")

    async def _add_request_id(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers[REQUEST_ID] = _request_id(request)


_ID = web.RequestKey(REQUEST_ID, str)


def _request_id(request: web.Request) -> str:
    if _ID not in request:
        request[_ID] = request_id(request.headers)
    return request[_ID]


def _headers(request: web.Request) -> dict[str, str]:
    headers = {name.lower(): value for name, value in request.headers.items()}
    headers[REQUEST_ID] = _request_id(request)
    return headers


async def _pass_on(
    request: web.Request, reply: Reply, chunks: AsyncIterator[bytes], said: dict[str, str]
) -> web.StreamResponse:
    headers = [*reply.headers, *said.items()]
    if not reply.streamed:
        body = b"".join([chunk async for chunk in chunks])
        return web.Response(status=reply.status, headers=headers, body=body)

    response = web.StreamResponse(status=reply.status, headers=headers)
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        try:
            async for chunk in chunks:
                await response.write(chunk)
        except EngineError:
            _cut(request.transport)
    return response


def _cut(transport: asyncio.Transport | None) -> None:
    """Without the last chunk, no client can take the partial text for the whole answer."""
    if transport is not None:
        transport.close()
