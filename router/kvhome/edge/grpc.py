"""`kvhome.v1.Router`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from hmac import compare_digest
from typing import NamedTuple

import grpc

from kvhome.edge.grpc_messages import from_choice, from_usage, to_body, to_request, to_usage
from kvhome.edge.grpc_reading import CLIENT_LEFT, MAX_PLAIN_BYTES, Context, MessageReader, decoded
from kvhome.edge.grpc_server import GrpcServer
from kvhome.edge.labels import REQUEST_ID, labels, node_label, request_id
from kvhome.engines.client import added_headers
from kvhome.engines.reading import EventSplitter, parse_event
from kvhome.errors import INTERNAL_ERROR, Refusal
from kvhome.fleet.health import Fault
from kvhome.plumbing import clock
from kvhome.prompt.body import MAX_BODY_BYTES
from kvhome.prompt.client_id import GRPC_SESSION
from kvhome.request.response import ResponseStream
from kvhome.request.router import Router
from kvhome.request.routes import find_route
from kvhome.scheduling.attempt import Attempt
from kvhome.scheduling.billing import shown_usage
from kvhome.scheduling.forwarding import NodeFailed
from kvhome.scheduling.request import Choice, Request, Sender
from kvhome.v1 import router_pb2 as pb

log = logging.getLogger(__name__)

CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    501: grpc.StatusCode.UNIMPLEMENTED,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
# A status travels in trailers, which clients limit to 8 KiB once percent-encoded.
MAX_DETAIL_BYTES = 1000
# Longer than any answer takes, so only a gateway that has lost track runs into it.
ROUTE_SECONDS = 3600
# A committed choice counts as load until its prefill should be over, and then this much more.
COMMIT_SECONDS = 5
CANCELLATION_SECONDS = 0.1
ADMIN_TOKEN = "x-kvhome-admin-token"


class Options(NamedTuple):
    as_json: bool
    commit: bool


class GatewayGuard(NamedTuple):
    """`Route` and `Locate` give engines' addresses, so a tenant's key alone does not open them."""

    # Whether only the operator's own programs can reach the port.
    is_private: bool
    admin_token: str | None

    def admits(self, headers: Mapping[str, str]) -> bool:
        if self.is_private:
            return True
        given = headers.get(ADMIN_TOKEN, "").encode(errors="replace")
        return bool(self.admin_token) and compare_digest(given, str(self.admin_token).encode())


def router_server(router: Router, guard: GatewayGuard) -> GrpcServer:
    budget_bytes = router.scheduler.admission.limits.body_bytes
    max_bytes = min(MAX_BODY_BYTES, budget_bytes)
    # The messages that are on their way in come to half of the memory for bodies at most.
    reader = MessageReader(max(2, budget_bytes // max_bytes // 2))
    service = RouterService(router, reader, guard)
    name = pb.DESCRIPTOR.services_by_name["Router"].full_name
    methods = {"Generate": service.Generate, "Route": service.Route, "Locate": service.Locate}
    return GrpcServer(name, methods, reader, max_body_bytes=max_bytes, on_stop=service.end_commits)


class RouterService:
    """Streams write to their context: a generator would hold its turn open until collected."""

    def __init__(self, router: Router, reader: MessageReader, guard: GatewayGuard) -> None:
        self._router, self._reader, self._guard = router, reader, guard
        # What ends each request whose choice `Locate` has committed, and when.
        self._commits: dict[ExitStack, asyncio.TimerHandle] = {}

    async def Generate(self, _: object, context: Context) -> None:
        async with self._statuses(context) as headers:
            with self._router.admit(headers, CLIENT_LEFT, rpc_method="Generate") as request:
                options = await self._read(context, request)
                answer = _Answer(context, options.as_json)
                await self._router.forward(request, answer.pass_on)
                attempt = request.attempts[-1]
                if attempt.fault:
                    raise NodeFailed(attempt)
                usage = from_usage(shown_usage(attempt))
            await context.write(
                pb.GenerateResponse(usage=usage, finish_reason=answer.finish_reason)
            )

    async def Route(self, _: object, context: Context) -> None:
        router = self._router
        async with self._statuses(context) as headers, asyncio.timeout(ROUTE_SECONDS):
            with router.admit(headers, CLIENT_LEFT, Sender.CLIENT, "Route") as request:
                self._check_gateway(request)
                await self._read(context, request, in_route=True)
                async with router.attempts.begin(request) as attempt:
                    await self._announce(context, request, attempt)
                    while (step := await _next_step(context)) and not step.HasField("outcome"):
                        if step.first_token and not attempt.has_output:
                            router.attempts.record_output(attempt, streamed=True)
                    if not step:  # gRPC shows a cancellation as an end first, and only then as one
                        await asyncio.sleep(CANCELLATION_SECONDS)
                    if step and step.outcome.failed:
                        evidence = "a gateway reports that it failed"
                        router.scheduler.record_fault(attempt, Fault.ERROR, evidence, clock.now())
                    else:
                        attempt.count(to_usage(step.outcome.usage if step else pb.Usage()))
                        self._complete(attempt)

    async def Locate(self, _: object, context: Context) -> None:
        scheduler, attempts = self._router.scheduler, self._router.attempts
        async with self._statuses(context) as headers:
            with ExitStack() as stack:
                admitted = self._router.admit(headers, CLIENT_LEFT, Sender.CLIENT, "Locate")
                request = stack.enter_context(admitted)
                self._check_gateway(request)
                request.max_wait_seconds = 0
                if not (await self._read(context, request)).commit:
                    choice = await attempts.afresh(request, scheduler.locate)
                    request.is_own_answer = True
                    return await self._announce(context, request, choice)
                attempt = await attempts.afresh(request, scheduler.place)
                assert attempt and attempt.decision
                self._complete(attempt)
                # The request stays open, so that it counts against its tenant's cap meanwhile.
                seconds = attempt.decision.chosen.first_token_seconds + COMMIT_SECONDS
                held, loop = stack.pop_all(), asyncio.get_running_loop()
                self._commits[held] = loop.call_later(seconds, self._end_commit, held)
                return await self._announce(context, request, attempt)

    def end_commits(self) -> None:
        """So that a replica which stops has recorded them."""
        for held in list(self._commits):
            self._end_commit(held)

    def _end_commit(self, held: ExitStack) -> None:
        self._commits.pop(held).cancel()
        held.close()

    @asynccontextmanager
    async def _statuses(self, context: Context) -> AsyncIterator[dict[str, str]]:
        """Gives the metadata as headers, and ends the call with the status for any error."""
        metadata = {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}
        metadata[REQUEST_ID] = request_id(metadata)
        trailers = [(REQUEST_ID, metadata[REQUEST_ID])]
        try:
            yield metadata
            return
        except Refusal as refusal:
            code, message = CODES.get(refusal.status, grpc.StatusCode.UNAVAILABLE), refusal.message
            trailers += refusal.headers.items()
            if refusal.retry_seconds:
                trailers.append(("grpc-retry-pushback-ms", str(refusal.retry_seconds * 1000)))
        except TimeoutError:
            code, message = grpc.StatusCode.DEADLINE_EXCEEDED, "The reservation has expired."
        except CLIENT_LEFT:
            return
        except Exception:  # gRPC would log its text and send it, and that may quote a prompt
            log.exception(
                "a gRPC call failed", extra={"facts": {"request_id": metadata[REQUEST_ID]}}
            )
            code, message = grpc.StatusCode.INTERNAL, INTERNAL_ERROR
        await context.abort(code, message[:MAX_DETAIL_BYTES], tuple(trailers))

    async def _read(self, context: Context, request: Request, in_route: bool = False) -> Options:
        """Of the call's first message, only the request's body is kept."""
        router = self._router
        async with router.uploading(request):
            data = await self._reader.read(context, request.tenant.name or context.peer())
            message = to_request(data or b"", in_route)
            api, body = to_body(message)
            options = Options(bool(message.json_body), message.commit)
            if message.session_id:
                request.headers[GRPC_SESSION] = message.session_id
            del data, message
            router.hold(request, len(body))
        await router.read(request, find_route("POST", api.path), body)
        return options

    def _complete(self, attempt: Attempt) -> None:
        if not attempt.has_output:
            self._router.attempts.record_output(attempt, streamed=False)
        attempt.complete()

    def _check_gateway(self, request: Request) -> None:
        if request.tenant.name and not self._guard.admits(request.headers):
            why = f"With tenants this call is for gateways, which send the {ADMIN_TOKEN} metadata."
            raise Refusal(403, why)

    async def _announce(self, context: Context, request: Request, choice: Attempt | Choice) -> None:
        """Sends the labels and the decision for a client that forwards by itself."""
        model, salt = await self._router.attempts.fields_for(request, choice.node)
        await context.send_initial_metadata(tuple(labels(request, choice).items()))
        message = from_choice(choice)
        message.headers.update(added_headers(choice.node, choice.decision))
        if salt != request.edited.cache_salt:
            message.cache_salt = salt or ""
        if model != request.edited.asked_model:
            message.model = model or ""
        await context.write(message)


def _for_customer(attempt: Attempt) -> pb.Decision:
    message = from_choice(attempt)
    if attempt.request.tenant.name:
        message.node = node_label(attempt.request, attempt.node)
        for field in ("url", "runner_up", "runner_up_cost_seconds"):
            message.ClearField(field)
    return message


async def _next_step(context: Context) -> pb.RouteRequest | None:
    data = await context.read()
    if isinstance(data, bytes) and len(data) > MAX_PLAIN_BYTES:
        raise Refusal(400, "Only the first message may be a `request`.")
    return decoded(data, pb.RouteRequest) if isinstance(data, bytes) else None


class _Answer:
    """What `Generate` sends of a node's reply: its JSON as it comes, or else its text."""

    def __init__(self, context: Context, as_json: bool) -> None:
        self._context, self._as_json = context, as_json
        self._splitter = EventSplitter()
        # It is known only of an answer that is sent as text.
        self.finish_reason = ""

    async def pass_on(self, stream: ResponseStream) -> None:
        context, attempt = self._context, stream.attempt
        await context.send_initial_metadata(tuple(labels(attempt.request, attempt).items()))
        if stream.status != 200:
            raise await stream.as_refusal()
        await context.write(pb.GenerateResponse(decision=_for_customer(attempt)))
        async for chunk in stream.chunks():
            if self._as_json:
                await context.write(pb.GenerateResponse(data=chunk))
            elif text := self._text_of(chunk):
                await context.write(pb.GenerateResponse(text=text))

    def _text_of(self, chunk: bytes) -> str:
        text = ""
        for data in self._splitter.feed(chunk):
            for choice in parse_event(data).choices:
                self.finish_reason = choice.finish_reason or self.finish_reason
                text += str(choice.text or (choice.delta or {}).get("content") or "")
        return text
