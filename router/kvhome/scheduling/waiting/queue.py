"""The requests that wait in the router."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

from kvhome.fleet.cache import Owner
from kvhome.fleet.node import Node
from kvhome.fleet.shared_load import SharedLoad
from kvhome.scheduling.admission import add_to
from kvhome.scheduling.request import Request, WaitReason


class Need(NamedTuple):
    """What a request that the gate holds asks of a node. It waits until some node has that.

    A warm turn that has been paused asks for its whole prompt, as a cold one does. Its cache is
    overfull, so its prefix is likely to be evicted while it waits.
    """

    model: str
    base: str
    # The nodes that it cannot use.
    excluded: frozenset[Node]
    owner: Owner
    # What it would add to a working set, and the time to compute that.
    tokens: float
    prompt_bytes: int
    prefill_seconds: float
    # Whether its node has died, so that many like it are about to come at once.
    is_stranded: bool
    # Whether it is the longest waiter, and its time has come.
    is_forced: bool = False


Waiter = tuple[Request, Need]


class Wait(NamedTuple):
    reason: WaitReason
    # What it waits for: room or prefill time, a busy node, or the stored response that
    # has this hash.
    cause: Need | Node | int
    # When to look at it again, if nothing happens sooner.
    until: float = math.inf
    # When to look at it again even if others with the same cause are ahead of it.
    recheck_by: float = math.inf


class Queued(NamedTuple):
    wait: Wait
    joined_at: float
    # Waiters are numbered as they join, since many may do so at the same time.
    number: int


class LaneSummary(NamedTuple):
    longest_waiter: Request
    # If no node is open to the smallest need, none is open to the lane's other needs either.
    smallest_need: Need
    recheck_by: float


class Lane:
    """The gate's waiters of one owner that can use the same nodes.

    The scheduler takes a step whenever anything happens, and thousands may be waiting. So it reads
    each lane's summary, and looks at the lane's waiters only if one of them might go.
    """

    def __init__(self, queued: Mapping[Request, Queued]) -> None:
        self._queued = queued
        self.needs: dict[Request, Need] = {}
        self._summary: LaneSummary | None = None

    def add(self, request: Request, need: Need) -> None:
        self.needs[request] = need
        self._summary = None

    def remove(self, request: Request) -> None:
        del self.needs[request]
        self._summary = None

    @property
    def summary(self) -> LaneSummary:
        if self._summary is None:
            self._summary = LaneSummary(
                longest_waiter=min(self.needs, key=attrgetter("first_asked_at")),
                smallest_need=min(self.needs.values(), key=attrgetter("tokens")),
                recheck_by=min(self._queued[request].wait.recheck_by for request in self.needs),
            )
        return self._summary


class Queue:
    def __init__(self, load: SharedLoad) -> None:
        self._load = load
        # Every waiter is here, in the order in which they joined.
        self.waits: dict[Request, Queued] = {}
        # Each request that the gate holds is in a lane. The others wait for a node or a response.
        self._lanes: dict[object, Lane] = {}
        self.others: dict[Request, Wait] = {}
        self._next_number = count()
        self.requests_by_tenant: Counter[str] = Counter()
        self.bytes_by_tenant: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self.waits)

    def add(self, request: Request, wait: Wait, now: float) -> None:
        self.waits[request] = Queued(wait, now, next(self._next_number))
        self._count(request, wait, 1)
        if isinstance(need := wait.cause, Need):
            self._lanes.setdefault(_lane_key(need), Lane(self.waits)).add(request, need)
        else:
            self.others[request] = wait

    def remove(self, request: Request, now: float) -> None:
        wait, joined_at, _ = self.waits.pop(request)
        request.wait_seconds += now - joined_at
        request.wait_reason = wait.reason
        self._count(request, wait, -1)
        if isinstance(need := wait.cause, Need):
            lane = self._lanes[_lane_key(need)]
            lane.remove(request)
            if not lane.needs:
                del self._lanes[_lane_key(need)]
        else:
            del self.others[request]

    @property
    def lanes(self) -> Collection[Lane]:
        return self._lanes.values()

    def waiters(self) -> Iterator[Waiter]:
        """All that the gate holds, in the order in which they joined."""
        for request, queued in self.waits.items():
            if isinstance(need := queued.wait.cause, Need):
                yield request, need

    def waiters_in(self, lanes: Iterable[Lane]) -> list[Waiter]:
        return self._in_order(waiter for lane in lanes for waiter in lane.needs.items())

    def longest_of_each_lane(self) -> list[Waiter]:
        longest = ((lane, lane.summary.longest_waiter) for lane in self.lanes)
        return self._in_order((request, lane.needs[request]) for lane, request in longest)

    def _in_order(self, waiters: Iterable[Waiter]) -> list[Waiter]:
        """The order is that in which they joined."""
        return sorted(waiters, key=lambda waiter: self.waits[waiter[0]].number)

    def _count(self, request: Request, wait: Wait, sign: int) -> None:
        add_to(self.requests_by_tenant, request.tenant.name, sign)
        add_to(self.bytes_by_tenant, request.tenant.name, sign * request.body_bytes)
        if isinstance(wait.cause, Need):
            add_to(self._load.waiting, request.base_model, sign)
            add_to(self._load.waiting_bytes, request.base_model, sign * wait.cause.prompt_bytes)


def _lane_key(need: Need) -> object:
    return need.owner, need.model, need.base, need.excluded


def first_by_base(waiters: Iterable[Waiter], order: Callable[[Request], Any]) -> dict[str, Waiter]:
    """The interactive waiter of each base model that comes first in this order."""
    by_base: defaultdict[str, list[Waiter]] = defaultdict(list)
    for request, need in waiters:
        if not request.batch:
            by_base[need.base].append((request, need))
    return {base: min(found, key=lambda each: order(each[0])) for base, found in by_base.items()}
