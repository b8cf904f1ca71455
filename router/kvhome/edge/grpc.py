"""`kvhome.v1.Router`, with health and reflection."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvhome.address import Address
from kvhome.edge.grpc_messages import from_decision, from_usage, to_call, to_usage
from kvhome.edge.labels import REQUEST_ID, labels, request_id
from kvhome.engines.events import EventSplitter
from kvhome.engines.reading import parse_event
from kvhome.errors import Refusal, UserError
from kvhome.placement.decision import Decision
from kvhome.prompt.body import MAX_BODY_BYTES
from kvhome.turn import Answer, Router, Turn
from kvhome.v1 import router_pb2 as pb
from kvhome.v1 import router_pb2_grpc

Context = grpc.aio.ServicerContext[Any, Any]

SERVICE = pb.DESCRIPTOR.services_by_name["Router"].full_name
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


class RouterService:
    """Streams write to their context: a generator would hold its turn open until collected."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: pb.Request, context: Context) -> None:
        async with _statuses(context):
            turn = self._begin(request, context)
            async with self._router.forward(turn) as answer:
                await _send_labels(context, turn, answer.decision)
                if answer.reply.status != 200:
                    said = b"".join([chunk async for chunk in answer.chunks])[:MAX_DETAIL_BYTES]
                    raise Refusal(answer.reply.status, said.decode(errors="replace"))
                await context.write(pb.GenerateResponse(decision=from_decision(answer.decision)))
                finish_reason = ""
                if request.json_body:
                    async for chunk in answer.chunks:
                        await context.write(pb.GenerateResponse(data=chunk))
                else:
                    finish_reason = await _send_text(context, answer)
            if turn.failed:
                raise Refusal(502, f"Node {answer.decision.node.name} failed during its answer.")
        usage = from_usage(turn.usage)
        await context.write(pb.GenerateResponse(usage=usage, finish_reason=finish_reason))

    async def Route(self, steps: AsyncIterator[pb.RouteRequest], context: Context) -> None:
        async with _statuses(context), asyncio.timeout(ROUTE_SECONDS):
            steps = aiter(steps)
            first = await anext(steps, pb.RouteRequest())
            if not first.HasField("request"):
                raise Refusal(400, "The first message must be a `request`.")
            turn = self._begin(first.request, context)
            turn.streamed = False  # the gateway need not tell us of the first token
            decision = self._router.locate(turn)
            with self._router.reserve(turn, decision) as reservation:
                await _send_labels(context, turn, decision)
                await context.write(from_decision(decision))
                async for step in steps:
                    if step.HasField("outcome"):
                        turn.usage, turn.failed = to_usage(step.outcome.usage), step.outcome.failed
                        break
                    if step.first_token:
                        reservation.first_token(time.time())
                if not turn.failed:
                    self._keep(turn, decision)

    async def Locate(self, request: pb.Request, context: Context) -> pb.Decision:
        async with _statuses(context):
            turn = self._begin(request, context)
            turn.streamed = False
            decision = self._router.locate(turn)
        if request.commit:
            held, price = ExitStack(), decision.chosen
            held.enter_context(self._router.reserve(turn, decision))
            seconds = price.backlog_seconds + price.prefill_seconds + COMMIT_SECONDS
            asyncio.get_running_loop().call_later(seconds, held.close)
            self._keep(turn, decision)
        await _send_labels(context, turn, decision)
        return from_decision(decision)

    def _begin(self, request: pb.Request, context: Context) -> Turn:
        metadata = {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}
        metadata[REQUEST_ID] = request_id(metadata)
        return self._router.begin(to_call(request, metadata))

    def _keep(self, turn: Turn, decision: Decision) -> None:
        """We have not seen an engine accept this client, so it must at least have brought a key."""
        if self._router.engines.may_act_for(turn.call.headers):
            self._router.accepted(turn, decision)


@asynccontextmanager
async def _statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Refusal as refusal:
        await context.abort(CODES.get(refusal.status, grpc.StatusCode.UNAVAILABLE), refusal.message)
    except TimeoutError:
        await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "The reservation has expired.")


async def _send_labels(context: Context, turn: Turn, decision: Decision) -> None:
    said = labels(decision) | {REQUEST_ID: turn.call.headers[REQUEST_ID]}
    await context.send_initial_metadata(tuple(said.items()))


async def _send_text(context: Context, answer: Answer) -> str:
    """Returns the finish reason."""
    splitter, finish_reason = EventSplitter(), ""
    async for chunk in answer.chunks:
        choices = [choice for data in splitter.feed(chunk) for choice in parse_event(data).choices]
        for choice in choices:
            finish_reason = choice.finish_reason or finish_reason
        if text := "".join(str(c.text or (c.delta or {}).get("content") or "") for c in choices):
            await context.write(pb.GenerateResponse(text=text))
    return finish_reason


class GrpcEdge:
    def __init__(self, router: Router) -> None:
        options = [("grpc.max_receive_message_length", MAX_BODY_BYTES), ("grpc.so_reuseport", 0)]
        self._server = grpc.aio.server(options=options)
        self._health = health.aio.HealthServicer()
        service: Any = RouterService(router)  # the stubs allow only generators
        router_pb2_grpc.add_RouterServicer_to_server(service, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)

    async def listen(self, address: Address) -> Address:
        try:
            port = self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise UserError(f"cannot listen on {address}: in use, or not this machine's") from None
        await self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        return Address(address.host, port)

    async def stop(self, grace_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)
