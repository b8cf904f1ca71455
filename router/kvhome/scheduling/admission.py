"""The caps on open requests and on the memory for their bodies."""

import math
from collections import Counter
from typing import NamedTuple

from kvhome.errors import Full, Refusal
from kvhome.scheduling.request import Request

# The rest of a replica's room is kept for sessions that are running.
NEW_SESSIONS_SHARE = 0.9


class Limits(NamedTuple):
    """What the operator sets. docs/settings.md says what each means."""

    requests: int = 10_000
    body_bytes: int = 512 * 2**20
    wait_seconds: float = 120
    first_token_seconds: float = 60
    idle_seconds: float = 300


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.open: set[Request] = set()
        self.open_by_tenant: Counter[str] = Counter()
        # The sum over the open requests.
        self.body_bytes = 0

    def enter(self, request: Request) -> None:
        """Comes before the body is read."""
        name, _, cap = request.tenant
        if cap and self.open_by_tenant[name] >= cap:
            raise Refusal(429, f"This tenant may have {cap} requests open at once.")
        if len(self.open) >= self.limits.requests:
            raise Full(503, "This router is full. Try again shortly.")
        self.open.add(request)
        self.open_by_tenant[name] += 1

    def check_new_session(self) -> None:
        if len(self.open) > math.ceil(NEW_SESSIONS_SHARE * self.limits.requests):
            raise Full(503, "This router is full, and takes no new sessions. Try again shortly.")

    def hold(self, request: Request, body_bytes: int) -> None:
        if request.body_bytes + body_bytes > self.limits.body_bytes:
            raise Refusal(413, "The body is larger than this router's --body-memory-mb.")
        if self.body_bytes + body_bytes > self.limits.body_bytes:
            raise Full(503, "This router holds too many request bodies. Try again shortly.")
        self.body_bytes += body_bytes
        request.body_bytes += body_bytes

    def release_body(self, request: Request) -> None:
        self.body_bytes -= request.body_bytes
        request.body, request.body_bytes = b"", 0

    def leave(self, request: Request) -> None:
        self.release_body(request)
        self.open.remove(request)
        self.open_by_tenant[name := request.tenant.name] -= 1
        if not self.open_by_tenant[name]:
            del self.open_by_tenant[name]
