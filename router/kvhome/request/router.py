"""The one path of a request: admit, read, forward, and record.

An edge calls `admit` and `read`, and then `forward`. If somebody else is to take the request to the
engine, the edge calls `attempts.begin` in place of `forward`, and reports how that went.
"""

import asyncio
import logging
import re
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvhome.engines.dialects import control_fields
from kvhome.engines.providers import came_by_overflow
from kvhome.errors import INTERNAL_ERROR, Full, Refusal
from kvhome.insight.names import client_of
from kvhome.plumbing import clock
from kvhome.plumbing.tasks import expire
from kvhome.prompt.parsed import AS_SENT, EditOptions
from kvhome.request.access import models_of, restrict, until_tested
from kvhome.request.attempts import Attempts
from kvhome.request.delivery import Delivery, PassOn
from kvhome.request.handoffs.base import Handoff
from kvhome.request.parser import Parser
from kvhome.request.rate_headers import rate_headers
from kvhome.request.routes import Goes, Route
from kvhome.request.tenants import Tenants
from kvhome.scheduling.forwarding import forward
from kvhome.scheduling.request import Request, Sender
from kvhome.scheduling.scheduler import Scheduler
from kvhome.scheduling.tenant import Tenant

if TYPE_CHECKING:  # it needs an extra
    from kvhome.request.tracing import Tracing

log = logging.getLogger(__name__)

PRIORITY_HEADER = "x-kvhome-priority"
TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
# The largest body at 5 Mbit/s.
BODY_SECONDS = 120
# The picker's protocol keeps 503 for when there is no endpoint at all.
GATEWAY_FULL_STATUS = 429


@dataclass(kw_only=True)
class Router:
    tenants: Tenants
    parser: Parser
    scheduler: Scheduler
    attempts: Attempts
    handoff: Handoff | None
    # It is called once for each request of a known tenant, when the request ends.
    record: Callable[[Request, Refusal | None], None]
    # It is called for each request that is refused before its tenant is known.
    record_unknown: Callable[[Refusal], None]
    tracing: "Tracing | None"
    refusals_by_status: Counter[int] = field(default_factory=Counter)

    @contextmanager
    def admit(
        self,
        headers: dict[str, str],
        client_left: tuple[type[Exception], ...],
        sender: Sender = Sender.ROUTER,
        rpc_method: str = "",
        route: Route | None = None,
    ) -> Iterator[Request]:
        """Lasts as long as the request. However the block ends, all that it held is freed.

        `client_left` has the errors by which the edge learns that its client has gone. Any other
        error but a `Refusal` is recorded as the router's own failure.
        """
        try:
            tenant = self.tenants.identify(headers)
        except Refusal as unknown:
            self.count_unknown(unknown, headers)
            raise
        request = Request(tenant, self.tenants.for_engines(headers), clock.now(), sender)
        request.rpc_method, refusal = rpc_method, None
        if route:
            request.route = route.pattern or route.path
        if tenant.per_minute:
            request.rate_headers = partial(self._rate_headers, tenant, request.route)
        if self.tracing:
            self.tracing.begin(request)
        elif parent := headers.get("traceparent"):
            request.trace_id = found[1] if (found := TRACEPARENT.match(parent)) else ""
        try:
            request.stays_in_fleet = came_by_overflow(headers)
            request.batch = _asks_for_batch(headers) or tenant.batch
            self.scheduler.admission.enter(request, request.arrived_at)
            yield request
        except Refusal as raised:
            refusal = raised
            if isinstance(refusal, Full) and sender is Sender.GATEWAY:
                refusal.status = GATEWAY_FULL_STATUS
            refusal.headers |= request.rate_headers()
            # Its frames hold the body, and would until the garbage collector next came by.
            traceback.clear_frames(refusal.__traceback__)
            raise
        except client_left:
            raise
        except Exception:
            refusal = Refusal(500, INTERNAL_ERROR)
            self.scheduler.fail(request, refusal, "the router had an error", clock.now())
            raise
        finally:
            self.scheduler.close(request, clock.now())
            was_answered = request.responded and request.attempts[-1].has_output
            unanswered_for = None if was_answered else refusal
            self.record(request, request.stopped_with or unanswered_for)
            if refusal and not was_answered:
                self._count_refusal(refusal, request)
            if self.tracing:
                self.tracing.end(request, refusal)
            # Cycles would be left for the garbage collector.
            request.attempts = []
            request.stopped_with = refusal = unanswered_for = None

    def set_tenants(self, tenants: Tenants) -> None:
        """A request that is waiting must not leave the site by a permission that has since gone."""
        self.tenants, in_file = tenants, {tenant.name: tenant for tenant in tenants.in_file()}
        for request in self.scheduler.admission.open:
            fresh = in_file.get(request.tenant.name)
            request.tenant = request.tenant._replace(
                overflow=bool(fresh and fresh.overflow),
                overflow_keys=fresh.overflow_keys if fresh else {},
            )

    def count_unknown(self, refusal: Refusal, headers: dict[str, str]) -> None:
        self._count_refusal(refusal, Request(self.tenants.named(""), headers, clock.now()))
        self.record_unknown(refusal)

    def _rate_headers(self, tenant: Tenant, path: str) -> dict[str, str]:
        allowances = self.scheduler.quotas.allowances(tenant, clock.now())
        return rate_headers(allowances, path, clock.wall())

    def _count_refusal(self, refusal: Refusal, request: Request) -> None:
        self.refusals_by_status[refusal.status] += 1
        is_known = request.model in self.scheduler.state.model_names.listed
        facts = request.log_facts() | {
            "client": " ".join(client_of(request.headers.get("user-agent", ""))).strip(),
            "route": request.route,
            "model": request.model if is_known else None,  # any other is a client's own text
            "status": refusal.status,
            "why": refusal.loggable,
            "wait_reason": request.wait_reason,
            "wait_seconds": round(request.wait_seconds + request.earlier_wait_seconds),
        }
        log.info("refused", extra={"facts": facts})

    def models(self, request: Request, name: str) -> object:
        """The answer to /v1/models, or to /v1/models/NAME."""
        request.is_own_answer = True
        return models_of(request.tenant, self.scheduler.state, name)

    @asynccontextmanager
    async def uploading(self, request: Request) -> AsyncIterator[None]:
        """Lasts while the body arrives. A slow one is ended if its room is needed."""
        admission = self.scheduler.admission
        if request.tenant.per_minute:
            self.scheduler.quotas.check(request.tenant, clock.now())
        try:
            async with asyncio.timeout(BODY_SECONDS) as timeout:
                admission.uploading[request] = partial(expire, timeout)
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
        tenant, state = request.tenant, self.scheduler.state
        if route.goes is Goes.TO_STORED_RESPONSE:
            request.stored_response = tenant.key.hash("response", route.name)
            return
        forwarded = request.sender is not Sender.CLIENT
        options = EditOptions(
            control_fields(route.api),
            state.model_names,
            tenant.rewrites if forwarded else AS_SENT.rewrites,
            needs_usage=forwarded,
        )
        if route.goes is Goes.BY_PROMPT and route.api:
            parsed = await self.parser.parse(route.api, body, request.headers, tenant.key, options)
            edited, request.stored_response = parsed.edited, parsed.prompt.previous_response
            request.parsed = replace(parsed, edited=request.edited)
            if parsed.in_background and not parsed.max_tokens and "tokens" in tenant.per_minute:
                raise Refusal(
                    400, "Under a rate of tokens, `background` needs `max_output_tokens`."
                )
        else:
            edited = await self.parser.address(route.api, body, tenant.key, options)
        request.body, request.edited = edited.body or body, replace(edited, body=None)
        request.model, request.node_fields = edited.model, edited.node_fields
        await until_tested(request, state)
        may_overflow = bool(
            state.providers and self.scheduler.overflow.access.providers_for(request)
        )
        await self.attempts.afresh(
            request, lambda request, _: restrict(request, route.api, state, may_overflow)
        )

    async def forward(
        self, request: Request, pass_on: PassOn, on_wait: Callable[[], None] | None = None
    ) -> None:
        """Tries nodes until one answers, and has `pass_on` give that reply to the client.

        `on_wait` is called if the request has to wait for a node. Raises `Refusal`.
        """
        delivery = Delivery(self.attempts, self.handoff, pass_on, on_wait)
        await forward(self.scheduler, delivery, request)


def _asks_for_batch(headers: dict[str, str]) -> bool:
    """A request may lower its own priority, but not raise it."""
    priority = headers.get(PRIORITY_HEADER, "interactive").strip().lower()
    if priority not in ("interactive", "batch"):
        raise Refusal(400, f"The {PRIORITY_HEADER} header must be `interactive` or `batch`.")
    return priority == "batch"
