"""The one path of a request: admit, read, then attempts until one answers, and record.

An edge calls `admit` and `read`, and then `forward`. If somebody else is to take the request to the
engine, the edge calls `place`, `running` and `prepare` in place of `forward`, and reports how that
went.
"""

import asyncio
import logging
import re
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvhome.engines.client import Engines, added_headers, passed_headers
from kvhome.engines.connections import EngineError, Reply
from kvhome.engines.dialects import control_fields
from kvhome.errors import Full, Refusal
from kvhome.insight.names import client_of
from kvhome.placement.decision import Reason
from kvhome.placement.health import Fault
from kvhome.placement.node import Node
from kvhome.plumbing import clock
from kvhome.plumbing.tasks import Interruptible
from kvhome.pools import Pool
from kvhome.pools.carrier import Carrier
from kvhome.prompt.api import Api
from kvhome.prompt.parsed import AS_SENT, NodeFields, Terms
from kvhome.request.access import models_of, restrict
from kvhome.request.legs import Legs
from kvhome.request.node_edits import NodeEdits
from kvhome.request.parser import Parser
from kvhome.request.response import NodeFailed, ResponseStream, Upstream
from kvhome.request.routes import Goes, Route
from kvhome.request.tenants import Tenants
from kvhome.scheduling.request import Attempt, Request, Sender
from kvhome.scheduling.scheduler import Scheduler

if TYPE_CHECKING:  # it needs an extra
    from kvhome.request.tracing import Tracing

log = logging.getLogger(__name__)

PRIORITY_HEADER = "x-kvhome-priority"
TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
# The largest body at 5 Mbit/s.
BODY_SECONDS = 120
# The picker's protocol keeps 503 for when there is no endpoint at all.
GATEWAY_FULL_STATUS = 429
LOGGED_FAULTS = Fault.ERROR, Fault.TIMEOUT, Fault.UNREACHABLE, Fault.PREFILL


@dataclass(kw_only=True)
class Router:
    tenants: Tenants
    parser: Parser
    node_edits: NodeEdits
    scheduler: Scheduler
    engines: Engines
    carrier: Carrier
    # Called once for each request that has had an attempt, when it ends.
    record: Callable[[Request], None]
    # A pool that can tell when a prefix has reached a node.
    asked_pool: Pool | None = None
    tracing: "Tracing | None" = None
    refusals_by_status: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._waiters: dict[Request, asyncio.Future[Attempt]] = {}
        self._legs = Legs(self, self.asked_pool)
        self._alarm: asyncio.TimerHandle | None = None
        self.scheduler.set_alarm = self._set_alarm

    @contextmanager
    def admit(self, headers: dict[str, str], sender: Sender = Sender.ROUTER) -> Iterator[Request]:
        """Lasts as long as the request. However the block ends, all that it held is freed."""
        try:
            tenant = self.tenants.identify(headers)
        except Refusal as unknown:
            self.count_refusal(unknown, Request(self.tenants.named(""), headers, clock.now()))
            raise
        request = Request(tenant, self.tenants.for_engines(headers), clock.now(), sender)
        refusal = None
        if self.tracing:
            self.tracing.begin(request)
        elif parent := headers.get("traceparent"):
            request.trace_id = found[1] if (found := TRACEPARENT.match(parent)) else ""
        try:
            request.batch = _asks_for_batch(headers) or tenant.batch
            self.scheduler.admission.enter(request, request.arrived_at)
            yield request
        except Refusal as raised:
            if isinstance(refusal := raised, Full) and sender is Sender.GATEWAY:
                refusal.status = GATEWAY_FULL_STATUS
            # Its frames hold the body, and would until the garbage collector next came by.
            traceback.clear_frames(refusal.__traceback__)
            raise
        finally:
            self.scheduler.close(request, clock.now())
            if request.attempts:
                self.record(request)
            if refusal:
                self.count_refusal(refusal, request)
            if self.tracing:
                self.tracing.end(request, refusal)
            request.attempts, refusal = [], None  # cycles would be left for the garbage collector

    def count_refusal(self, refusal: Refusal, request: Request) -> None:
        self.refusals_by_status[refusal.status] += 1
        is_known = request.model in self.scheduler.state.model_names.listed
        facts = request.log_facts() | {
            "client": " ".join(client_of(request.headers.get("user-agent", ""))).strip(),
            "route": request.route,
            "model": request.model if is_known else None,  # any other is a client's own text
            "status": refusal.status,
            "why": refusal.loggable,
            "wait_reason": request.wait_reason,
            "wait_seconds": round(request.wait_seconds),
        }
        log.info("refused", extra={"facts": facts})

    def models(self, request: Request, name: str) -> object:
        """The answer to /v1/models, or to /v1/models/NAME."""
        return models_of(request.tenant, self.scheduler.state, name)

    @asynccontextmanager
    async def uploading(self, request: Request) -> AsyncIterator[None]:
        """Lasts while the body arrives. A slow one is ended if its room is needed."""
        admission = self.scheduler.admission
        if request.tenant.per_minute:
            self.scheduler.quotas.check(request.tenant, clock.now())
        try:
            async with asyncio.timeout(BODY_SECONDS):
                with Interruptible() as block:
                    admission.uploading[request] = block.interrupt
                    yield
        except TimeoutError:
            if request in admission.open:
                raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
        finally:
            admission.uploading.pop(request, None)
        if request not in admission.open:
            raise Full(503, "The body came too slowly for a router that is full.")

    def hold(self, request: Request, body_bytes: int) -> None:
        self.scheduler.admission.hold(request, body_bytes, clock.now())

    async def read(self, request: Request, route: Route, body: bytes, query: str = "") -> None:
        """Finds what the request is to be placed by, and what the engine is to get."""
        request.method, request.path, request.query = route.method, route.path, query
        request.route, request.computes = route.pattern or route.path, route.computes
        tenant = request.tenant
        if route.goes is Goes.TO_STORED_RESPONSE:
            request.stored_response = tenant.key.hash("response", route.name)
            return
        forwarded = request.sender is not Sender.CLIENT
        terms = Terms(
            control_fields(route.api),
            self.scheduler.state.model_names,
            tenant.rewrites if forwarded else AS_SENT.rewrites,
            needs_usage=forwarded,
        )
        if route.goes is Goes.BY_PROMPT and route.api:
            parsed = await self.parser.parse(route.api, body, request.headers, tenant.key, terms)
            edited, request.stored_response = parsed.edited, parsed.prompt.previous_response
            request.parsed = replace(parsed, edited=request.edited)
            if parsed.in_background and not parsed.max_tokens and "tokens" in tenant.per_minute:
                raise Refusal(
                    400, "Under a rate of tokens, `background` needs `max_output_tokens`."
                )
        else:
            edited = await self.parser.address(route.api, body, tenant.key, terms)
        request.body, request.edited = edited.body or body, replace(edited, body=None)
        request.model, request.node_fields = edited.model, edited.node_fields
        await restrict(request, route.api, self.scheduler.state)

    @asynccontextmanager
    async def forward(self, request: Request) -> AsyncIterator[ResponseStream]:
        """Tries nodes until one answers, or until a node's refusal is to be the answer."""
        while True:
            try:
                with self.running(attempt := await self.place(request)):
                    await self.prepare(attempt)
                    async with self._prefilled(attempt) as body:
                        with (
                            await self.send(attempt, body) as reply,
                            self.reading(attempt, reply) as stream,
                        ):
                            del body  # which is freed at the first token
                            await stream.begin()
                            if self._is_answer(attempt):
                                request.responded = True
                                yield stream
                                return
            except NodeFailed:
                if not self.scheduler.may_retry(request, clock.now()):
                    raise

    async def place(self, request: Request, now: float | None = None) -> Attempt:
        """Waits for a node."""
        return self.scheduler.place(request, now or clock.now()) or await self._wait(request)

    @contextmanager
    def running(self, attempt: Attempt) -> Iterator[None]:
        """Holds the attempt's load and its time limits while it lasts."""
        scheduler, watched = self.scheduler, self.scheduler.deadlines.watched
        if self.tracing:
            self.tracing.begin_attempt(attempt)
        try:
            with Interruptible() as block:
                if attempt.request.sender is not Sender.CLIENT:  # which need not tell of progress
                    watched[attempt] = block.interrupt
                yield
        except EngineError as error:
            scheduler.record_fault(attempt, error.fault, str(error), clock.now())
            raise NodeFailed(attempt, error.fault) from None
        except TimeoutError:
            if attempt.fault:
                raise NodeFailed(attempt, attempt.fault) from None
            raise Refusal(408, "The client has stopped reading the answer.") from None
        finally:
            watched.pop(attempt, None)
            scheduler.finish(attempt, clock.now())
            if attempt.fault in LOGGED_FAULTS:
                facts = {"facts": attempt.request.log_facts()}
                log.warning("node %s failed: %s", attempt.node.name, attempt.evidence, extra=facts)

    async def prepare(self, attempt: Attempt) -> None:
        """Gets the request ready for the attempt's node, and the node for the request."""
        request = attempt.request
        await self._edit_for_node(attempt)
        if attempt.reason.moved and self.engines.may_act_for(request.headers):
            self.carrier.hint(attempt.node, Api(request.path), request.body)

    async def _edit_for_node(self, attempt: Attempt) -> bytes:
        request = attempt.request
        if request.body:
            has, wanted = request.node_fields, await self.fields_for(request, attempt.node)
            request.body = await self.node_edits.apply(
                request.body, has, wanted, request.tenant.key
            )
            request.node_fields = wanted
        return request.body

    async def fields_for(self, request: Request, node: Node) -> NodeFields:
        return await self.node_edits.fields_for(node, request.edited.node_fields, request.tenant)

    async def send(self, attempt: Attempt, body: bytes | None) -> Reply:
        """With the request's own body, unless a leg of a split turn needs another."""
        request, body = attempt.request, body or attempt.request.body
        url = attempt.node.url + request.path + (request.query and f"?{request.query}")
        headers = passed_headers(request.headers) | self.own_headers(attempt)
        if attempt.prefill:
            return await self.engines.send_once(url, headers, body, attempt.note_sent)
        renewed = partial(self._edit_for_node, attempt) if body is request.body else None
        return await self.engines.send(request.method, url, headers, body, renewed)

    def _prefilled(self, attempt: Attempt) -> AbstractAsyncContextManager[bytes | None]:
        return self._legs.prefilled(attempt) if self.scheduler.placer.handoff else nullcontext()

    def own_headers(self, attempt: Attempt) -> dict[str, str]:
        headers = added_headers(attempt.node, attempt.decision)
        return headers | self.tracing.headers(attempt) if self.tracing else headers

    def reading(self, attempt: Attempt, upstream: Upstream) -> ResponseStream:
        on_output = (lambda *_: None) if attempt.is_prefill else self.record_output
        return ResponseStream(attempt, upstream, self.scheduler, on_output, self._legs.counted)

    def record_output(self, attempt: Attempt, streamed: bool) -> None:
        """The engine has computed the prompt, so from now on a drain can carry its branch."""
        request, decision = attempt.request, attempt.decision
        # Unless we have seen an engine accept this client, it must at least have brought a key.
        accepted = request.sender is not Sender.CLIENT or self.engines.may_act_for(request.headers)
        if decision and accepted and attempt.reason is not Reason.PINNED:
            asked, has = request.edited.node_fields, request.node_fields
            moved = partial(self.node_edits.moved, asked, has, request.tenant)
            self.carrier.keep(decision, request.path, request.body, moved)
        self.scheduler.record_output(attempt, streamed, clock.now())

    def _is_answer(self, attempt: Attempt) -> bool:
        """Whether the client is to get the reply that has begun, or another node the request."""
        if attempt.fault is Fault.PREFILL:  # its error may name the hand-off's hosts
            raise NodeFailed(attempt, attempt.fault)
        return not (attempt.fault and self.scheduler.may_retry(attempt.request, clock.now()))

    async def _wait(self, request: Request) -> Attempt:
        if request.on_wait:
            request.on_wait()
        self._waiters[request] = asyncio.get_running_loop().create_future()
        try:
            return await self._waiters[request]
        finally:
            del self._waiters[request]

    def _set_alarm(self, when: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = asyncio.get_running_loop().call_later(when - clock.now(), self._end_waits)

    def _end_waits(self) -> None:
        for request, result in self.scheduler.step(clock.now()):
            if (waiter := self._waiters[request]).cancelled():
                continue  # its client has just left, and `admit` is about to free the attempt
            if isinstance(result, Attempt):
                waiter.set_result(result)
            else:
                waiter.set_exception(result)


def _asks_for_batch(headers: dict[str, str]) -> bool:
    """A request may lower its own priority, but not raise it."""
    priority = headers.get(PRIORITY_HEADER, "interactive").strip().lower()
    if priority not in ("interactive", "batch"):
        raise Refusal(400, f"The {PRIORITY_HEADER} header must be `interactive` or `batch`.")
    return priority == "batch"
