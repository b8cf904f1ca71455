"""The picker's routes are those of the traffic port. Any other is refused at the gateway."""

import logging
from contextlib import suppress

import grpc

from kvhome.edge.body import read_body
from kvhome.edge.grpc_reading import CLIENT_LEFT, Context
from kvhome.edge.http_errors import error_body, error_event
from kvhome.edge.labels import REQUEST_ID, request_id
from kvhome.edge.picker.exchange import exchange
from kvhome.edge.picker.gateway import Gateway, Gone
from kvhome.errors import Refusal
from kvhome.request.router import Router
from kvhome.request.routes import Goes, find_route
from kvhome.scheduling.request import Sender

log = logging.getLogger(__name__)

# Of the time that the gateway allows, the rest is for the refusal to reach it.
WAIT_SHARE = 0.9
GATEWAY_LEFT = Gone, *CLIENT_LEFT


class PickerService:
    def __init__(self, router: Router, with_fallback: bool) -> None:
        self._router, self._with_fallback = router, with_fallback

    async def Process(self, _: object, context: Context) -> None:
        gateway, label = Gateway(context), {}
        try:
            await gateway.read_request_head()
            label[REQUEST_ID] = request_id(gateway.headers)
            try:
                await self._serve(gateway, label)
            except Refusal as refusal:
                await _refuse(gateway, refusal, label)
            return
        except GATEWAY_LEFT:
            if gateway.dispatched:
                return
            code = grpc.StatusCode.ABORTED
        except Refusal:  # its first message could not be read
            code = grpc.StatusCode.INVALID_ARGUMENT
        except Exception:  # gRPC would log its text and send it, and that may quote a prompt
            log.exception(
                "the picker failed", extra={"facts": {"request_id": label.get(REQUEST_ID)}}
            )
            code = grpc.StatusCode.INTERNAL
        # A stream that ends well tells Envoy to go on without us, and so unchecked.
        with suppress(grpc.aio.BaseError):
            await context.abort(code, "The request was not seen through.")

    async def _serve(self, gateway: Gateway, label: dict[str, str]) -> None:
        if not gateway.full_duplex:
            raise Refusal(500, "The gateway must send the picker bodies as FULL_DUPLEX_STREAMED.")
        router, route = self._router, find_route(gateway.method, gateway.path)
        headers = gateway.headers | label
        with router.admit(headers, GATEWAY_LEFT, Sender.GATEWAY, route=route) as request:
            if route.goes is Goes.NOWHERE:
                models = router.models(request, route.name)
                return await gateway.answer(200, label | request.rate_headers(), models)
            chunks = gateway.chunks("request")
            await router.read(request, route, await read_body(chunks, router, request))
            request.max_wait_seconds = max(
                0.001, WAIT_SHARE * gateway.seconds_left(request.arrived_at)
            )
            return await exchange(router, gateway, request, self._with_fallback)


async def _refuse(gateway: Gateway, refusal: Refusal, label: dict[str, str]) -> None:
    if gateway.streaming:
        await gateway.send_chunk("response", error_event(gateway.path, refusal))
    await gateway.answer(refusal.status, label | refusal.headers, error_body(gateway.path, refusal))
