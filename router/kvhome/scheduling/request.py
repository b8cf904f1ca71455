"""One client request, and its attempts: each is one try on one node."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from kvhome.placement.decision import Decision, Reason
from kvhome.placement.health import Fault
from kvhome.placement.lineage import Lineage
from kvhome.placement.node import Node
from kvhome.placement.reservation import Reservation
from kvhome.placement.usage import Usage
from kvhome.prompt.fingerprint import Key
from kvhome.prompt.parsed import ParsedRequest


class Tenant(NamedTuple):
    # Empty when no tenants are set.
    name: str
    key: Key
    max_requests: int | None = None
    # Its share of the room when there is not enough, and whether all its work is batch.
    weight: float = 1.0
    batch: bool = False


class Sender(Enum):
    """Who takes the request to the engine."""

    ROUTER = auto()  # which can therefore try again
    GATEWAY = auto()  # which shows us the reply
    CLIENT = auto()  # which only tells us how it went


class Outcome(StrEnum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"  # the client left
    REJECTED = "rejected"  # the client's fault
    REFUSED = "refused"  # the node was busy, or could not take it
    FAILED = "failed"  # before any output
    CUT = "cut"  # after some


class WaitReason(StrEnum):
    ROOM = "room"  # it was cold, and no cache had room for it
    BUSY = "busy"  # the engine's queue was full
    RECOVERY = "recovery"  # its home had died, and another such session was being computed
    RESPONSE = "response"  # it names a stored response that another replica had yet to tell of


@dataclass(slots=True, eq=False)
class Request:
    tenant: Tenant
    # With lower-case names, and with the credentials that the engine is to see.
    headers: dict[str, str] = field(repr=False)
    arrived_at: float
    sender: Sender = Sender.ROUTER
    # For how long its edge can keep it waiting, whatever the limits allow.
    max_wait_seconds: float = math.inf
    batch: bool = False
    # The nodes that its edge cannot send it to.
    out_of_reach: Callable[[], Collection[Node]] = tuple

    # As the engine is to get them. The body is let go once an engine has computed it.
    method: str = "POST"
    path: str = ""
    query: str = field(default="", repr=False)
    body: bytes = field(default=b"", repr=False)
    # What it has of the replica's memory for bodies.
    body_bytes: int = 0

    # A request goes by its prompt, or else to the node that keeps the stored response with this
    # hash, or else to the least busy node that has its model.
    parsed: ParsedRequest | None = None
    stored_response: int = 0
    model: str | None = None
    # Which a node may know by another name.
    model_in_body: str | None = None

    # Kept from the first decision, so that all its attempts are of one session and turn.
    lineage: Lineage | None = None
    attempts: "list[Attempt]" = field(default_factory=list)
    # When it asked for a node, and when it first did if this is not its client's first try.
    ready_at: float | None = None
    first_asked_at: float = 0.0
    wait_seconds: float = 0.0
    wait_reason: WaitReason | None = None
    # Whether the client has been sent the start of a node's reply, after which there is no retry.
    responded: bool = False

    @property
    def id(self) -> str:
        return self.headers.get("x-request-id", "")


class Choice(NamedTuple):
    node: Node
    reason: Reason
    # None for a request with no prompt.
    decision: Decision | None = None


@dataclass(slots=True, eq=False)
class Attempt:
    request: Request
    node: Node
    reason: Reason
    decision: Decision | None
    reservation: Reservation
    started_at: float

    usage: Usage = Usage()  # noqa: RUF009
    has_output: bool = False
    whole: bool = False
    fault: Fault | None = None
    evidence: str = ""
    failed_at: float = 0.0
    # When its request may try this node again, which for most faults is never.
    node_barred_until: float = 0.0

    # For its time limits: the chunks received, and when their count was last seen to rise.
    chunks: int = 0
    chunks_seen: int = 0
    heard_at: float = 0.0
    # Whether it is the client that we wait for, and not the engine.
    awaiting_client: bool = False

    @property
    def outcome(self) -> Outcome:
        if self.fault is None:
            return Outcome.COMPLETED if self.whole else Outcome.CANCELLED
        if self.has_output:
            return Outcome.CUT
        if self.fault in (Fault.ERROR, Fault.TIMEOUT):
            return Outcome.FAILED
        nodes_own = self.fault in (Fault.BUSY, Fault.UNREACHABLE)
        served_elsewhere = self.request.attempts[-1].has_output
        return Outcome.REFUSED if nodes_own or served_elsewhere else Outcome.REJECTED
