"""`kvhome.v1.Router`."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import grpc

from kvhome.edge.grpc_messages import from_decision, from_usage, to_body, to_usage
from kvhome.edge.grpc_server import GrpcServer
from kvhome.edge.labels import REQUEST_ID, labels, request_id
from kvhome.engines.events import EventSplitter
from kvhome.engines.reading import parse_event
from kvhome.errors import Refusal
from kvhome.placement.decision import Decision
from kvhome.prompt.body import MAX_BODY_BYTES
from kvhome.prompt.client_id import GRPC_SESSION
from kvhome.prompt.parsed import tenant_salt
from kvhome.request.admission import Ticket
from kvhome.request.flight import Flight, Turn, engine_headers
from kvhome.request.response import Answer
from kvhome.request.router import Router
from kvhome.v1 import router_pb2 as pb
from kvhome.v1 import router_pb2_grpc

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
# A status travels in trailers, which clients limit to 8 KiB once percent-encoded.
MAX_DETAIL_BYTES = 1000
# Longer than any answer takes, so only a gateway that has lost track runs into it.
ROUTE_SECONDS = 3600
# A committed choice counts as load until its prefill should be over, and then this much more.
COMMIT_SECONDS = 5


def router_server(router: Router) -> GrpcServer:
    edge = GrpcServer(pb.DESCRIPTOR.services_by_name["Router"].full_name)
    service: Any = RouterService(router)  # the stubs allow only generators
    router_pb2_grpc.add_RouterServicer_to_server(service, edge.server)
    return edge


class RouterService:
    """Streams write to their context: a generator would hold its turn open until collected."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: pb.Request, context: Context) -> None:
        async with self._admitted(context) as ticket:
            as_json = bool(request.json_body)
            turn = await self._begin(request, ticket)
            async with self._router.forward(turn) as answer:
                flight = answer.flight
                assert flight is not None
                await _send_labels(context, turn, flight.decision)
                if answer.reply.status != 200:
                    said = (await answer.reply.read())[:MAX_DETAIL_BYTES]
                    raise Refusal(answer.reply.status, said.decode(errors="replace"))
                await context.write(pb.GenerateResponse(decision=from_decision(flight.decision)))
                finish_reason = ""
                if as_json:
                    async for chunk in answer.chunks():
                        await context.write(pb.GenerateResponse(data=chunk))
                else:
                    finish_reason = await _send_text(context, answer)
            if flight.failed:
                raise Refusal(502, f"Node {flight.decision.node.name} failed during its answer.")
            usage = from_usage(flight.usage)
            await context.write(pb.GenerateResponse(usage=usage, finish_reason=finish_reason))

    async def Route(self, steps: AsyncIterator[pb.RouteRequest], context: Context) -> None:
        async with self._admitted(context) as ticket, asyncio.timeout(ROUTE_SECONDS):
            steps = aiter(steps)
            first = await anext(steps, pb.RouteRequest())
            if not first.HasField("request"):
                raise Refusal(400, "The first message must be a `request`.")
            turn = await self._begin(first.request, ticket)
            decision = self._router.locate(turn)
            # As if not streamed, since the gateway need not tell us of the first token.
            with self._router.reserve(turn, decision, streamed=False) as flight:
                await _send_labels(context, turn, decision)
                await context.write(_for_gateway(turn, decision))
                async for step in steps:
                    if step.HasField("outcome"):
                        flight.usage = to_usage(step.outcome.usage)
                        flight.failed = step.outcome.failed
                        break
                    if step.first_token:
                        flight.first_token()
                        self._keep(flight)
                if not flight.failed:
                    self._keep(flight)

    async def Locate(self, request: pb.Request, context: Context) -> pb.Decision:
        async with self._admitted(context) as ticket:
            turn = await self._begin(request, ticket)
            decision = self._router.locate(turn)
            if request.commit:
                held, price = ExitStack(), decision.chosen
                self._keep(held.enter_context(self._router.reserve(turn, decision, streamed=False)))
                seconds = price.first_token_seconds + COMMIT_SECONDS
                asyncio.get_running_loop().call_later(seconds, held.close)
            await _send_labels(context, turn, decision)
            return _for_gateway(turn, decision)

    @asynccontextmanager
    async def _admitted(self, context: Context) -> AsyncIterator[Ticket]:
        metadata = {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}
        metadata[REQUEST_ID] = request_id(metadata)
        trailers = [(REQUEST_ID, metadata[REQUEST_ID])]
        try:
            with self._router.admission.admit(metadata) as ticket:
                yield ticket
            return
        except Refusal as refusal:
            code, message = CODES.get(refusal.status, grpc.StatusCode.UNAVAILABLE), refusal.message
            if refusal.retry_seconds:
                trailers.append(("retry-after", str(refusal.retry_seconds)))
                trailers.append(("grpc-retry-pushback-ms", str(refusal.retry_seconds * 1000)))
        except TimeoutError:
            code, message = grpc.StatusCode.DEADLINE_EXCEEDED, "The reservation has expired."
        except (grpc.aio.BaseError, asyncio.InvalidStateError):  # the client has left
            return
        except Exception:  # gRPC would log its text and send it, and that may quote a prompt
            log.exception("a gRPC call failed", extra={"request_id": metadata[REQUEST_ID]})
            code, message = grpc.StatusCode.INTERNAL, "Internal error."
        await context.abort(code, message[:MAX_DETAIL_BYTES], tuple(trailers))

    async def _begin(self, request: pb.Request, ticket: Ticket) -> Turn:
        if request.session_id:
            ticket.headers[GRPC_SESSION] = request.session_id
        api, body = to_body(request)
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(413, f"The body is over {MAX_BODY_BYTES // 2**20} MiB.")
        ticket.hold(len(body))
        return await self._router.begin(ticket, api, body)

    def _keep(self, flight: Flight) -> None:
        """We have not seen an engine accept this client, so it must at least have brought a key."""
        flight.accepted(may_carry=self._router.engines.may_act_for(flight.turn.call.headers))


def _for_gateway(turn: Turn, decision: Decision) -> pb.Decision:
    message, tenant = from_decision(decision), turn.ticket.tenant
    message.headers.update(engine_headers(decision))
    if tenant.name:
        message.cache_salt = tenant_salt(turn.parsed.cache_salt, tenant.key)
    return message


async def _send_labels(context: Context, turn: Turn, decision: Decision) -> None:
    said = labels(decision) | {REQUEST_ID: turn.request_id}
    await context.send_initial_metadata(tuple(said.items()))


async def _send_text(context: Context, answer: Answer) -> str:
    """Returns the finish reason."""
    splitter, finish_reason = EventSplitter(), ""
    async for chunk in answer.chunks():
        choices = [choice for data in splitter.feed(chunk) for choice in parse_event(data).choices]
        for choice in choices:
            finish_reason = choice.finish_reason or finish_reason
        if text := "".join(str(c.text or (c.delta or {}).get("content") or "") for c in choices):
            await context.write(pb.GenerateResponse(text=text))
    return finish_reason
