"""One try of a request on one node. Only its own methods change its state."""

import math
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from kvhome.fleet.health import Fault
from kvhome.fleet.node import Node
from kvhome.fleet.provider import Provider
from kvhome.fleet.usage import NO_USAGE, Usage
from kvhome.scheduling.placement.decision import Decision, Reason
from kvhome.scheduling.placement.reservation import Reservation
from kvhome.scheduling.request import Choice, Request


class AttemptState(Enum):
    """An attempt that ends in one of the first three has been left by its client."""

    PLACED = auto()  # It holds load on its node, which has not been sent anything.
    SENT = auto()
    ANSWERING = auto()  # The node has computed the prompt, and output has begun.
    COMPLETED = auto()
    FAILED = auto()  # There was a fault before any output.
    CUT = auto()  # There was a fault after some.


WITH_OUTPUT = AttemptState.ANSWERING, AttemptState.COMPLETED, AttemptState.CUT


class Outcome(StrEnum):
    """How an attempt has ended, as reports name it."""

    COMPLETED = "completed"
    CANCELLED = "cancelled"  # The client left.
    REJECTED = "rejected"  # The request was at fault.
    REFUSED = "refused"  # The node was busy, or could not take it.
    FAILED = "failed"
    CUT = "cut"


class Failure(NamedTuple):
    fault: Fault
    # It never quotes the request or the reply.
    evidence: str
    at: float
    # When the request may try the same node again, which for most faults is never.
    node_barred_until: float = math.inf
    # Whether the router gave up for a reason of its own, which says nothing of the node.
    is_routers_own: bool = False


@dataclass(slots=True)
class Progress:
    """How a reply is moving, for its time limits and its tenant's rate. Its readers count."""

    # Any part of an event counts, since it is a sign of life. Bills go by `Attempt.events`.
    events: int = 0
    # The count as of the last look, and when it was last seen to have risen.
    events_seen: int = 0
    heard_at: float = 0.0
    # Whether it is the client that is being waited for, and not the engine.
    awaits_client: bool = False


class Attempt:
    def __init__(
        self,
        request: Request,
        choice: Choice,
        reservation: Reservation,
        now: float,
        is_prefill: bool = False,
    ) -> None:
        self.request, self.reservation = request, reservation
        self.node: Node = choice.node
        self.provider = choice.node if isinstance(choice.node, Provider) else None
        self.reason: Reason = choice.reason
        self.decision: Decision | None = choice.decision
        self.sent_bytes = request.body_bytes
        # A split turn has two legs. The one that answers the client names the other as `prefill`.
        self.is_prefill = is_prefill
        self.prefill: Attempt | None = None

        self.state = AttemptState.PLACED
        # It is set in the states FAILED and CUT.
        self.failure: Failure | None = None
        self.started_at, self.ended_at = now, 0.0
        self.progress = Progress()
        # What the engine counted. If it did not, the events of its stream give an estimate.
        self.usage, self.events = NO_USAGE, 0
        # For asking the engine afterwards: some of a stream that had no count, and the id of a
        # stored response. `recounted` is what came of that.
        self.sample, self.response_id = b"", ""
        self.recounted = NO_USAGE

    def follow(self, prefill: "Attempt | None", now: float) -> None:
        """Makes it the second leg after this first one, or with None a whole turn again."""
        self.prefill, self.started_at = prefill, now

    def take_over(self, now: float) -> None:
        """Its first leg has computed the prompt, so its own time counts from now."""
        self.started_at = now

    def mark_sent(self) -> None:
        if self.state is AttemptState.PLACED:
            self.state = AttemptState.SENT

    def begin_output(self) -> None:
        if self.state in (AttemptState.PLACED, AttemptState.SENT):
            self.state = AttemptState.ANSWERING

    def count(self, usage: Usage, events: int = 0) -> None:
        self.usage, self.events = usage, events

    def keep_for_recount(self, sample: bytes, response_id: str) -> None:
        self.sample, self.response_id = sample, response_id

    def recount(self, usage: Usage) -> None:
        self.recounted = usage

    def complete(self) -> None:
        if self.failure is None:
            self.state = AttemptState.COMPLETED

    def fail(self, failure: Failure) -> None:
        self.state = AttemptState.CUT if self.has_output else AttemptState.FAILED
        self.failure = failure

    def end(self, now: float) -> None:
        self.ended_at = now

    @property
    def has_output(self) -> bool:
        return self.state in WITH_OUTPUT

    @property
    def is_complete(self) -> bool:
        return self.state is AttemptState.COMPLETED

    @property
    def fault(self) -> Fault | None:
        return self.failure.fault if self.failure else None

    @property
    def evidence(self) -> str:
        return self.failure.evidence if self.failure else ""

    @property
    def node_barred_until(self) -> float:
        return self.failure.node_barred_until if self.failure else 0.0

    @property
    def outcome(self) -> Outcome:
        match self.state:
            case AttemptState.COMPLETED:
                return Outcome.COMPLETED
            case AttemptState.CUT:
                return Outcome.CUT
            case AttemptState.FAILED:
                return self._outcome_of_fault()
            case _:
                return Outcome.CANCELLED

    def _outcome_of_fault(self) -> Outcome:
        if self.fault in (Fault.ERROR, Fault.TIMEOUT, Fault.PREFILL):
            return Outcome.FAILED
        if self.provider:
            return Outcome.REFUSED
        is_nodes_own = self.fault in (Fault.BUSY, Fault.UNREACHABLE)
        is_served_elsewhere = self.request.attempts[-1].has_output
        return Outcome.REFUSED if is_nodes_own or is_served_elsewhere else Outcome.REJECTED
