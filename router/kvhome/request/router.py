"""The one path of a request: admit, read, then attempts until one answers, and record.

An edge calls `admit` and `read`, and then `forward`. If somebody else is to take the request to the
engine, the edge calls `attempt` in place of `forward`, and reports how that went.
"""

import asyncio
import logging
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from kvhome.engines.client import Engines, added_headers, passed_headers
from kvhome.engines.connections import EngineError, Reply
from kvhome.errors import Full, Refusal
from kvhome.placement.decision import Reason
from kvhome.placement.health import Fault
from kvhome.plumbing import clock
from kvhome.pools.carrier import Carrier
from kvhome.prompt.api import Api
from kvhome.prompt.edits import tenant_salt, with_field
from kvhome.prompt.parsed import ParsedAddress, ParsedRequest
from kvhome.request.parser import Parser
from kvhome.request.response import ResponseStream, Upstream
from kvhome.request.routes import Goes, Route
from kvhome.request.tenants import Tenants
from kvhome.scheduling.request import Attempt, Request, Sender
from kvhome.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

PRIORITY_HEADER = "x-kvhome-priority"
# The largest body at 5 Mbit/s.
BODY_SECONDS = 120
STATUS_OF_FAULT = {Fault.UNREACHABLE: 503, Fault.BUSY: 503, Fault.TIMEOUT: 504}
STATUS_OF_FAULT |= {Fault.INVALID: 400, Fault.TOO_LONG: 400}
# The picker's protocol keeps 503 for when there is no endpoint at all.
GATEWAY_FULL_STATUS = 429


class NodeFailed(Refusal):
    """An attempt has ended with no reply to pass on, or with half of one."""

    def __init__(self, attempt: Attempt, fault: Fault) -> None:
        message = f"Node {attempt.node.name} failed: {attempt.evidence}."
        super().__init__(STATUS_OF_FAULT.get(fault, 502), message)


@dataclass(kw_only=True)
class Router:
    tenants: Tenants
    parser: Parser
    scheduler: Scheduler
    engines: Engines
    carrier: Carrier
    # Called once for each request that has had an attempt, when it ends.
    record: Callable[[Request], None]
    refusals_by_status: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._waiters: dict[Request, asyncio.Future[Attempt]] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self.scheduler.set_alarm = self._set_alarm

    @contextmanager
    def admit(self, headers: dict[str, str], sender: Sender = Sender.ROUTER) -> Iterator[Request]:
        """Lasts as long as the request. However the block ends, all that it held is freed."""
        request = None
        try:
            tenant = self.tenants.identify(headers)
            request = Request(tenant, self.tenants.for_engines(headers), clock.now(), sender)
            request.batch = _asks_for_batch(headers) or tenant.batch
            self.scheduler.admission.enter(request, request.arrived_at)
            try:
                yield request
            finally:
                self.scheduler.close(request, clock.now())
                if request.attempts:
                    self.record(request)
                    request.attempts = []  # a cycle would be left for the garbage collector
        except Refusal as refusal:
            if isinstance(refusal, Full) and sender is Sender.GATEWAY:
                refusal.status = GATEWAY_FULL_STATUS
            # Its frames hold the body, and would until the garbage collector next came by.
            traceback.clear_frames(refusal.__traceback__)
            self.count_refusal(refusal, headers.get("x-request-id", ""), request)
            raise

    def count_refusal(self, refusal: Refusal, request_id: str, request: Request | None) -> None:
        self.refusals_by_status[refusal.status] += 1
        facts: dict[str, object] = {"request_id": request_id, "status": refusal.status}
        if request and request.wait_reason:
            waited = {
                "wait_reason": request.wait_reason,
                "wait_seconds": round(request.wait_seconds),
            }
            facts |= {"tenant": request.tenant.name, "batch": request.batch, **waited}
        log.info("refused", extra=facts)

    @asynccontextmanager
    async def uploading(self, request: Request) -> AsyncIterator[None]:
        """Lasts while the body arrives. A slow one is ended if its room is needed."""
        admission = self.scheduler.admission
        try:
            async with asyncio.timeout(BODY_SECONDS) as limit:
                admission.uploading[request] = partial(_expire, limit)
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
        tenant = request.tenant
        if route.goes is Goes.TO_STORED_RESPONSE:
            request.stored_response = tenant.key.hash("response", route.name)
            return
        found: ParsedRequest | ParsedAddress
        if route.goes is Goes.BY_PROMPT:
            found = await self.parser.parse(Api(route.path), body, request.headers, tenant.key)
            request.parsed, request.stored_response = found, found.prompt.previous_response
            request.model = found.prompt.model
        else:
            found = await self.parser.address(body, tenant.key)
            request.model = found.model
        if route.path == Api.RESPONSES.path:
            self._rule_out_lost_adapters(request)
        salt = {"cache_salt": tenant_salt(found.cache_salt, tenant.key)} if tenant.name else {}
        if found.fields_to_remove or (salt and found.cache_salt is not None):
            body = await self.parser.edit(body, salt, found.fields_to_remove, tenant.key)
        elif salt:
            body = with_field(body, "cache_salt", salt["cache_salt"])
        request.body, request.model_in_body = body, request.model

    @asynccontextmanager
    async def forward(self, request: Request) -> AsyncIterator[ResponseStream]:
        """Tries nodes until one answers, or until a node's refusal is to be the answer."""
        while True:
            try:
                async with self.attempt(request) as attempt:
                    with await self._send(attempt) as reply, self.reading(attempt, reply) as stream:
                        await stream.begin()
                        if not (attempt.fault and self.scheduler.may_retry(request, clock.now())):
                            request.responded = True
                            yield stream
                            return
            except NodeFailed:
                if not self.scheduler.may_retry(request, clock.now()):
                    raise

    @asynccontextmanager
    async def attempt(self, request: Request, now: float | None = None) -> AsyncIterator[Attempt]:
        """Waits for a node, and holds the attempt's load and its time limits while it lasts."""
        scheduler, watched = self.scheduler, self.scheduler.deadlines.watched
        attempt = scheduler.place(request, now or clock.now()) or await self._wait(request)
        try:
            async with asyncio.timeout(None) as limit:
                if request.sender is not Sender.CLIENT:  # which need not tell us of any progress
                    watched[attempt] = partial(_expire, limit)
                name = attempt.node.model_names.get(request.model or "", request.model)
                if name and name != request.model_in_body:
                    edit = self.parser.edit(request.body, {"model": name}, (), request.tenant.key)
                    request.body, request.model_in_body = await edit, name
                if attempt.reason.moved and self.engines.may_act_for(request.headers):
                    self.carrier.hint(attempt.node, Api(request.path), request.body)
                yield attempt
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
            if attempt.fault in (Fault.ERROR, Fault.TIMEOUT, Fault.UNREACHABLE):
                facts = {"request_id": request.id}
                log.warning("node %s failed: %s", attempt.node.name, attempt.evidence, extra=facts)

    def reading(self, attempt: Attempt, upstream: Upstream) -> ResponseStream:
        return ResponseStream(attempt, upstream, self.scheduler, self.record_output)

    def record_output(self, attempt: Attempt, streamed: bool) -> None:
        """The engine has computed the prompt, so from now on a drain can carry its branch."""
        request, decision = attempt.request, attempt.decision
        # Unless we have seen an engine accept this client, it must at least have brought a key.
        accepted = request.sender is not Sender.CLIENT or self.engines.may_act_for(request.headers)
        if decision and accepted and attempt.reason is not Reason.PINNED:
            self.carrier.keep(decision, Api(request.path), request.body)
        self.scheduler.record_output(attempt, streamed, clock.now())

    def _rule_out_lost_adapters(self, request: Request) -> None:
        """SGLang, which has its own names for adapters, applies none on Responses."""
        model, nodes = request.model or "", self.scheduler.state.nodes.values()
        unable = [n for n in nodes if n.model_names and model in chain(*n.model_names.items())]
        if unable and all(node in unable or not node.serves(model) for node in nodes):
            raise Refusal(
                400, "SGLang ignores adapters on /v1/responses. Use another API for this model."
            )
        request.out_of_reach = lambda: unable

    async def _send(self, attempt: Attempt) -> Reply:
        request = attempt.request
        url = attempt.node.url + request.path + (request.query and f"?{request.query}")
        headers = passed_headers(request.headers) | added_headers(attempt.node, attempt.decision)
        return await self.engines.send(request.method, url, headers, request.body)

    async def _wait(self, request: Request) -> Attempt:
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


def _expire(limit: asyncio.Timeout) -> None:
    if not limit.expired():
        limit.reschedule(0)
