"""The picker's routes are those of the traffic port. Any other is refused at the gateway."""

import asyncio
import logging
import re
from contextlib import suppress
from functools import partial
from urllib.parse import unquote

import grpc

from kvhome.edge.grpc import Context
from kvhome.edge.http import ROUTED_BY_LOAD
from kvhome.edge.http_errors import error_body, error_event, error_headers
from kvhome.edge.labels import REQUEST_ID, request_id
from kvhome.edge.picker.body import read_body
from kvhome.edge.picker.exchange import Exchange
from kvhome.edge.picker.gateway import Gateway, Gone
from kvhome.errors import Refusal
from kvhome.placement.decision import Reason
from kvhome.prompt.api import Api
from kvhome.request.admission import Ticket
from kvhome.request.errand import by_load
from kvhome.request.router import Router

log = logging.getLogger(__name__)

TURNS = {api.path: api for api in Api}
STORED = re.compile(r"GET /v1/responses/([\w-]+)|POST /v1/responses/([\w-]+)/cancel", re.ASCII)
MODELS = re.compile(r"GET /v1/models(?:/(.+))?")
# The protocol keeps 503 for when there is no endpoint at all.
FULL_STATUS = 429


class PickerService:
    def __init__(self, router: Router, with_fallback: bool) -> None:
        self._router, self._with_fallback = router, with_fallback

    async def Process(self, _: object, context: Context) -> None:
        gateway, label = Gateway(context), {}
        try:
            await gateway.read_request_head()
            label[REQUEST_ID] = request_id(gateway.headers)
            try:
                with self._router.admission.admit(gateway.headers | label, FULL_STATUS) as ticket:
                    await self._route(gateway, ticket)
            except Refusal as refusal:
                await _refuse(gateway, refusal, label)
            return
        except (Gone, grpc.aio.BaseError, asyncio.InvalidStateError):
            if gateway.dispatched:
                return
            code = grpc.StatusCode.ABORTED
        except Exception:  # gRPC would log its text and send it, and that may quote a prompt
            log.exception("the picker failed", extra={"request_id": label.get(REQUEST_ID)})
            code = grpc.StatusCode.INTERNAL
        # A stream that ends well tells Envoy to go on without us, and so unchecked.
        with suppress(grpc.aio.BaseError):
            await context.abort(code, "The request was not seen through.")

    async def _route(self, gateway: Gateway, ticket: Ticket) -> None:
        if not gateway.full_duplex:
            raise Refusal(500, "The gateway must send the picker bodies as FULL_DUPLEX_STREAMED.")
        router, path, route = self._router, gateway.path, f"{gateway.method} {gateway.path}"
        exchange = Exchange(router, gateway, ticket)
        if gateway.method == "POST" and path in TURNS:
            turn = await router.begin(ticket, TURNS[path], await read_body(gateway, ticket))
            await exchange.turn(turn, self._with_fallback)
        elif gateway.method == "POST" and path in ROUTED_BY_LOAD:
            body, choose = await by_load(router, ticket, await read_body(gateway, ticket))
            await exchange.errand(body, Reason.LOAD, choose)
        elif stored := STORED.fullmatch(route):
            await read_body(gateway, ticket)
            keeper = partial(
                router.placer.keeper, ticket.tenant.key.hash("response", stored[1] or stored[2])
            )
            await exchange.errand(b"", Reason.PINNED, lambda tried: keeper(tried)[0])
        elif models := MODELS.fullmatch(route):
            await gateway.answer(
                200, {REQUEST_ID: ticket.headers[REQUEST_ID]}, self._models(models[1])
            )
        else:
            raise Refusal(404, "There is no such route.")

    def _models(self, name: str | None) -> object:
        models = self._router.placer.models()
        if name is None:
            return {"object": "list", "data": list(models.values())}
        if (name := unquote(name)) not in models:
            raise self._router.placer.unknown_model()
        return models[name]


async def _refuse(gateway: Gateway, refusal: Refusal, label: dict[str, str]) -> None:
    if gateway.streaming:
        await gateway.send_chunk("response", error_event(gateway.path, refusal))
    await gateway.answer(
        refusal.status, label | error_headers(refusal), error_body(gateway.path, refusal)
    )
