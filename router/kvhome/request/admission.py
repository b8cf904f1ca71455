"""Who gets in when there is not room for all. Nothing queues here: the answer is yes or no."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from kvhome.errors import Full, Refusal
from kvhome.placement.decision import Decision, Placer
from kvhome.plumbing import clock
from kvhome.request.tenants import Tenant, Tenants
from kvhome.request.watchdog import Watchdog

log = logging.getLogger(__name__)

# The rest of a replica's room is kept for sessions that are running.
NEW_SESSIONS_SHARE = 0.9
# A running session is cheap to serve and dear to lose, so it may wait this many times longer.
RUNNING_PATIENCE = 3
# The expected wait rests on learned rates, so it counts once this share of it has been seen.
SEEN_SHARE = 0.1
# The official SDKs ignore a longer Retry-After.
MAX_RETRY_SECONDS = 60


class Limits(NamedTuple):
    requests: int
    body_bytes: int
    wait_seconds: float


@dataclass(slots=True, eq=False)
class Ticket:
    """One open request."""

    admission: "Admission"
    tenant: Tenant
    # With lower-case names, and with the credentials that the engine is to see.
    headers: dict[str, str]
    body_bytes: int = 0

    def hold(self, body_bytes: int) -> None:
        admission = self.admission
        if self.body_bytes + body_bytes > admission.limits.body_bytes:
            raise Refusal(413, "The body is larger than this router's --body-memory-mb.")
        if admission.body_bytes + body_bytes > admission.limits.body_bytes:
            raise Full(503, "This router holds too many request bodies. Try again shortly.")
        admission.body_bytes += body_bytes
        self.body_bytes += body_bytes

    def release_body(self) -> None:
        self.admission.body_bytes -= self.body_bytes
        self.body_bytes = 0


class Admission:
    def __init__(
        self, tenants: Tenants, limits: Limits, placer: Placer, watchdog: Watchdog
    ) -> None:
        self.tenants, self.limits = tenants, limits
        self._placer, self._watchdog = placer, watchdog
        self.open: set[Ticket] = set()
        # The sum over the open tickets.
        self.body_bytes = 0
        self.open_by_tenant: Counter[str] = Counter()
        self.refusals_by_status: Counter[int] = Counter()

    @contextmanager
    def admit(self, headers: dict[str, str], full_status: int = 503) -> Iterator[Ticket]:
        """Comes before the body is read, and lasts as long as the request."""
        try:
            ticket = self._enter(headers)
            try:
                yield ticket
            finally:
                self._leave(ticket)
        except Refusal as refusal:
            if isinstance(refusal, Full):
                refusal.status = full_status
            self.refusals_by_status[refusal.status] += 1
            facts = {"request_id": headers.get("x-request-id"), "status": refusal.status}
            log.info("refused", extra=facts)
            raise

    def make_room(self, decision: Decision) -> None:
        """Once it is known whose turn this is: running sessions go before new ones."""
        new = decision.lineage.previous is None
        if new and len(self.open) > math.ceil(NEW_SESSIONS_SHARE * self.limits.requests):
            raise Full(503, "This router is full, and takes no new sessions. Try again shortly.")
        patience = self.limits.wait_seconds * (1 if new else RUNNING_PATIENCE)
        if self._watchdog.longest_wait_seconds < SEEN_SHARE * patience:
            return
        wait = self._placer.wait_seconds(decision.prompt.model, clock.now())
        if wait > patience:
            retry_seconds = min(MAX_RETRY_SECONDS, math.ceil(wait - patience))
            raise Full(503, f"The fleet is full: the wait would be {wait:.0f} s.", retry_seconds)

    def _enter(self, headers: dict[str, str]) -> Ticket:
        tenant = self.tenants.identify(headers)
        if tenant.max_requests and self.open_by_tenant[tenant.name] >= tenant.max_requests:
            raise Refusal(429, f"This tenant may have {tenant.max_requests} requests open at once.")
        if len(self.open) >= self.limits.requests:
            raise Full(503, "This router is full. Try again shortly.")
        ticket = Ticket(self, tenant, self.tenants.for_engines(headers))
        self.open.add(ticket)
        self.open_by_tenant[tenant.name] += 1
        return ticket

    def _leave(self, ticket: Ticket) -> None:
        ticket.release_body()
        self.open.remove(ticket)
        self.open_by_tenant[name := ticket.tenant.name] -= 1
        if not self.open_by_tenant[name]:
            del self.open_by_tenant[name]
