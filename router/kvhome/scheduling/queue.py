"""The requests that wait in the router, and whose turn is next."""

import math
from bisect import insort
from collections import Counter
from collections.abc import Collection
from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

from kvhome.placement.node import Node
from kvhome.placement.shared_load import SharedLoad
from kvhome.scheduling.admission import add_to
from kvhome.scheduling.request import Request, WaitReason

# Each turn weighs this much more than the one before in a tenant's service, so that the last few
# hundred count.
SERVICE_GROWTH = 1.005


class Wait(NamedTuple):
    """A waiter is looked at again when an attempt moves on, on news, and every second or so."""

    reason: WaitReason
    # What it waits for: room, a busy node, and so on. Requests with the same cause
    # stand in one line, of which only the next and the longest waiter are reconsidered.
    cause: object
    # When that is, if nothing happens sooner; and when it is reconsidered wherever it stands.
    until: float
    deadline: float


class RoomFor(NamedTuple):
    """Requests that can use the same nodes wait in one line, and hold up no others."""

    model: str
    excluded: frozenset[Node]


class _Line(NamedTuple):
    cause: object
    batch: bool
    tenant: str


class Queue:
    def __init__(self, load: SharedLoad) -> None:
        self._load = load
        # Each with the time at which it joined.
        self.waits: dict[Request, tuple[Wait, float]] = {}
        self.requests_by_tenant: Counter[str] = Counter()
        self.bytes_by_tenant: Counter[str] = Counter()
        # Each with the longest waiter first.
        self._lines: dict[_Line, list[Request]] = {}
        # A heap, whose entries are left in it when their requests stop waiting.
        self._deadlines: list[tuple[float, int, Request]] = []
        self._order = count()
        # By tenant, the prompt tokens that it has lately been served, over its weight.
        self._service: dict[str, float] = {}
        self._service_scale = 1.0

    def __len__(self) -> int:
        return len(self.waits)

    def add(self, request: Request, wait: Wait, now: float) -> None:
        self.waits[request] = wait, now
        insort(self._lines.setdefault(_line(request, wait), []), request, key=_seniority)
        self._count(request, wait, 1)
        if len(self._deadlines) > 2 * len(self.waits):
            self._deadlines = [entry for entry in self._deadlines if self._is_current(entry)]
            heapify(self._deadlines)
        heappush(self._deadlines, (wait.deadline, next(self._order), request))

    def remove(self, request: Request, now: float) -> None:
        wait, since = self.waits.pop(request)
        request.wait_seconds, request.wait_reason = request.wait_seconds + now - since, wait.reason
        self._lines[line := _line(request, wait)].remove(request)
        if not self._lines[line]:
            del self._lines[line]
        self._count(request, wait, -1)
        if not self.waits:
            self._deadlines.clear()

    def causes(self) -> set[object]:
        return {line.cause for line in self._lines}

    def next_for(self, cause: object) -> Request | None:
        """Interactive before batch, and then the tenant that has had least for its weight."""
        lines = (line for line in self._lines if line.cause == cause)
        line = min(
            lines, key=lambda line: (line.batch, self._service.get(line.tenant, 0)), default=None
        )
        return self._lines[line][0] if line else None

    def longest_for(self, cause: object) -> Request | None:
        """Of the interactive ones."""
        firsts = (
            of[0] for line, of in self._lines.items() if line.cause == cause and not line.batch
        )
        return min(firsts, key=_seniority, default=None)

    def due(self, now: float) -> Collection[Request]:
        """Each once, though one that has changed lines has an entry for each."""
        due: dict[Request, None] = {}
        while self._deadlines and self._deadlines[0][0] <= now:
            if self._is_current(entry := heappop(self._deadlines)):
                due[entry[2]] = None
        return due

    @property
    def next_deadline(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    def record_service(self, request: Request, tokens: float) -> None:
        name, more = request.tenant.name, tokens / request.tenant.weight * self._service_scale
        self._service[name] = self._service.get(name, 0) + more
        self._service_scale *= SERVICE_GROWTH
        if self._service_scale > 1e6:  # which also forgets the tenants that have gone
            scale, self._service_scale = self._service_scale, 1.0
            self._service = {name: n / scale for name, n in self._service.items() if n > scale}

    def _count(self, request: Request, wait: Wait, sign: int) -> None:
        add_to(self.requests_by_tenant, request.tenant.name, sign)
        add_to(self.bytes_by_tenant, request.tenant.name, sign * request.body_bytes)
        if wait.reason is WaitReason.ROOM and request.parsed:
            prompt = request.parsed.prompt
            add_to(self._load.waiting, prompt.model, sign)
            add_to(self._load.waiting_bytes, prompt.model, sign * prompt.size)
            self._load.waiting_since.pop(prompt.model, None)
            firsts = [
                of[0].first_asked_at
                for (cause, batch, _), of in self._lines.items()
                if isinstance(cause, RoomFor) and cause.model == prompt.model and not batch
            ]
            if firsts:
                self._load.waiting_since[prompt.model] = min(firsts)

    def _is_current(self, entry: tuple[float, int, Request]) -> bool:
        deadline, _, request = entry
        return request in self.waits and self.waits[request][0].deadline == deadline


def _line(request: Request, wait: Wait) -> _Line:
    return _Line(wait.cause, request.batch, request.tenant.name)


def _seniority(request: Request) -> float:
    return request.first_asked_at
