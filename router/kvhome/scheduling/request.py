"""One client request, and its attempts: each is one try on one node."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from msgspec import Struct

from kvhome.placement.cache import Owner
from kvhome.placement.decision import Decision, Reason
from kvhome.placement.health import Fault
from kvhome.placement.lineage import Lineage
from kvhome.placement.node import Node
from kvhome.placement.reservation import Reservation
from kvhome.placement.usage import NO_USAGE, Usage
from kvhome.prompt.parsed import Edited, NodeFields, ParsedRequest
from kvhome.prompt.parts import BYTES_PER_TOKEN
from kvhome.scheduling.tenant import Tenant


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
    PREFILL = "prefill"  # it was cold, and every node with room was computing another prompt
    BUSY = "busy"  # the engine's queue was full
    RECOVERY = "recovery"  # only in the turn logs of 0.2.0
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
    # Whose share it counts towards, and whose queue it is in. The scheduler sets both.
    owner: Owner = Owner()  # noqa: RUF009
    base_model: str = ""
    # Tells its edge that it has begun to wait.
    on_wait: Callable[[], None] | None = None
    # The nodes that its edge cannot send it to.
    out_of_reach: Callable[[], Collection[Node]] = tuple

    # As the engine is to get them. The body is let go once an engine has computed it.
    method: str = "POST"
    path: str = ""
    query: str = field(default="", repr=False)
    body: bytes = field(default=b"", repr=False)
    # What it has of the replica's memory for bodies.
    body_bytes: int = 0
    # Its path without any id in it, and whether an engine runs the model for it.
    route: str = ""
    computes: bool = False
    # What was changed in it. The body that came of that is not kept here.
    edited: Edited = Edited()  # noqa: RUF009

    # A request goes by its prompt, or else to the node that keeps the stored response with this
    # hash, or else to the least busy node that has its model.
    parsed: ParsedRequest | None = None
    stored_response: int = 0
    model: str | None = None
    # As the body has them now, which is for the node of its latest attempt.
    node_fields: NodeFields = NodeFields()  # noqa: RUF009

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
    # What has been taken from its tenant's tokens a minute.
    charged_tokens: float = 0.0
    trace_id: str = ""

    @property
    def id(self) -> str:
        return self.headers.get("x-request-id", "")

    def log_facts(self) -> dict[str, object]:
        """What every line of the log about it says."""
        name, key_id = self.tenant.name, self.tenant.key_id
        return {"request_id": self.id, "trace_id": self.trace_id, "tenant": name, "key_id": key_id}


class Choice(Struct, frozen=True):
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
    ended_at: float = 0.0
    # A split turn has two legs. The one that answers the client names the other, which comes first.
    is_prefill: bool = False
    prefill: "Attempt | None" = None
    # Whether the second has been sent.
    sent: bool = False

    usage: Usage = NO_USAGE
    # For an estimate, where no usage came: the events of its stream, and the size of its body.
    events: int = 0
    sent_bytes: int = 0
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

    def note_sent(self) -> None:
        self.sent = True

    @property
    def most_cached_tokens(self) -> float:
        """What a prefill node computed was not cached, whatever the decode node says.

        A busy SGLang node gives its count after the decode node's. Until then the map stands in.
        """
        leg = self.prefill
        if leg and leg.usage.prompt_tokens is not None:
            return leg.usage.cached_tokens or 0
        return round(leg.decision.chosen.cached_tokens) if leg and leg.decision else math.inf

    @property
    def shown_usage(self) -> Usage:
        """As the client sees it."""
        if self.prefill is None or self.usage.cached_tokens is None:
            return self.usage
        cached_tokens = int(min(self.usage.cached_tokens, self.most_cached_tokens))
        return self.usage._replace(cached_tokens=cached_tokens)

    def billed(self) -> tuple[Usage, bool]:
        """The tokens that were served, and whether they are an estimate for want of a count."""
        usage, decision = self.shown_usage, self.decision
        if not self.request.computes:
            return Usage(), False
        if not self.has_output:
            return self._estimate(0) if self._has_wasted_prefill else (Usage(), False)
        if usage.prompt_tokens is not None and (self.whole or not decision):
            unreported = self.prefill is not None and self.prefill.usage.prompt_tokens is None
            return usage, unreported and usage != self.usage
        parsed = self.request.parsed
        most_tokens = parsed.max_tokens if parsed and parsed.in_background else None
        # An engine sends about one token in each event. In the background it goes on unseen.
        return self._estimate(usage.output_tokens or round(most_tokens or self.events))

    @property
    def _has_wasted_prefill(self) -> bool:
        """Its prompt was computed, and is cached for a second try, but its client had no answer."""
        if self.outcome not in (Outcome.CANCELLED, Outcome.REJECTED) or self.decision is None:
            return False
        if self.prefill:
            return self.prefill.has_output
        # Only a stream shows when its prefill ends.
        streamed = self.request.parsed and self.request.parsed.streamed
        unseen = not (streamed or self.fault or self.request.sender is Sender.CLIENT)
        return unseen and self.ended_at - self.started_at > self.decision.chosen.first_token_seconds

    def _estimate(self, output_tokens: int) -> tuple[Usage, bool]:
        decision, sent_tokens = self.decision, self.sent_bytes // BYTES_PER_TOKEN
        if decision is None:
            return Usage(sent_tokens), True
        prompt_tokens, cached_tokens, *_ = self.shown_usage
        if prompt_tokens is None:  # a batch of prompts is placed by its first alone
            prompt_tokens = round(decision.prompt_tokens if decision.prompt.single else sent_tokens)
        if cached_tokens is None:
            computed_by = self.prefill.decision if self.prefill else decision
            expected = (computed_by or decision).chosen.cached_tokens
            cached_tokens = min(prompt_tokens, round(expected))
        return Usage(prompt_tokens, cached_tokens, output_tokens), True

    @property
    def outcome(self) -> Outcome:
        if self.fault is None:
            return Outcome.COMPLETED if self.whole else Outcome.CANCELLED
        if self.has_output:
            return Outcome.CUT
        if self.fault in (Fault.ERROR, Fault.TIMEOUT, Fault.PREFILL):
            return Outcome.FAILED
        nodes_own = self.fault in (Fault.BUSY, Fault.UNREACHABLE)
        served_elsewhere = self.request.attempts[-1].has_output
        return Outcome.REFUSED if nodes_own or served_elsewhere else Outcome.REJECTED
