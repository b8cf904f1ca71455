"""When a request may be tried again, and which node is to blame once another has served it."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kvhome.placement import health
from kvhome.placement.decision import Reason
from kvhome.placement.health import Fault, State
from kvhome.placement.node import Node
from kvhome.scheduling.request import Attempt, Request, Sender

# A request that an engine took and never answered may be what killed it.
MAX_FAILURES = 2
# When many nodes fail, retries add a fifth to the load, once a dead node's whole queue has gone.
RETRIES_PER_REQUEST = 0.2
MAX_SAVED_RETRIES = 500
# A refusal costs an engine little. Once so many nodes have given one, it is taken as final.
MAX_REFUSING_NODES = 4
# Of gateways' requests that a node did not serve, so many kinds are remembered, for so long.
MAX_DOUBTS, DOUBT_SECONDS = 1024, 60


class _Doubt(NamedTuple):
    finding: health.Finding
    sent_at: float
    failed_at: float


class RetryPolicy:
    def __init__(self) -> None:
        self.retries = 0
        self._saved_retries: float = MAX_SAVED_RETRIES
        # A gateway does not let us ask a second node, so the next request of the same kind does.
        self._doubts: dict[int, dict[Node, _Doubt]] = {}

    def record_request(self) -> None:
        self._saved_retries = min(MAX_SAVED_RETRIES, self._saved_retries + RETRIES_PER_REQUEST)

    def record_failure(self, attempt: Attempt, working: bool, now: float) -> None:
        """`working` says that the attempt's node has other requests open."""
        request, node = attempt.request, attempt.node
        if attempt.fault is Fault.PREFILL:
            return
        attempt.node_barred_until = math.inf
        if attempt.fault is Fault.BUSY and node.health.usable:
            refusals = [each for each in request.attempts if each.node is node]
            # An idle node that goes on saying so is never going to take this request.
            if working or now - refusals[0].started_at < health.BUSY_SECONDS:
                pause_seconds = health.FIRST_PAUSE_SECONDS * 2 ** min(len(refusals) - 1, 10)
                attempt.node_barred_until = now + min(health.MAX_PAUSE_SECONDS, pause_seconds)
        # With tenants, one of them could otherwise take a node out by lying about it.
        believed = request.sender is Sender.GATEWAY or not request.tenant.name
        if request.sender is not Sender.ROUTER and believed and (doubt := _doubt(attempt)):
            by_prompt = attempt.fault is Fault.ERROR and request.sender is Sender.GATEWAY
            self._doubts.setdefault(_kinds(request)[by_prompt], {})[node] = doubt
            if len(self._doubts) > MAX_DOUBTS:
                del self._doubts[next(iter(self._doubts))]

    def record_success(self, attempt: Attempt, now: float) -> None:
        if not self._doubts and len(attempt.request.attempts) == 1:
            return
        earlier = {each.node: _doubt(each) for each in attempt.request.attempts[:-1]}
        for kind in _kinds(attempt.request) if self._doubts else ():
            earlier |= self._doubts.pop(kind, {})
        for node, doubt in earlier.items():
            if doubt and node is not attempt.node and now - doubt.failed_at < DOUBT_SECONDS:
                node.health.record_strike(*doubt, now)

    def doubts(self, request: Request, node: Node) -> bool:
        """Whether it awaits a probe, or has not served a gateway's earlier request of this kind."""
        if node.health.suspicions >= health.SUSPICIONS_BEFORE_PROBE:
            return True
        return bool(self._doubts) and any(node in self._doubts.get(k, ()) for k in _kinds(request))

    def ruled_out(self, request: Request, nodes: Collection[Node]) -> Iterator[Node]:
        for attempt in request.attempts:
            if attempt.node_barred_until == math.inf:
                yield attempt.node
            if attempt.fault is Fault.TOO_LONG:
                limit = attempt.node.context_tokens(request.model)
                yield from (n for n in nodes if n.context_tokens(request.model) <= limit)

    def allows(self, request: Request) -> bool:
        fault, attempts = request.attempts[-1].fault, request.attempts
        if request.sender is not Sender.ROUTER or request.responded or fault is Fault.INVALID:
            return False
        if fault is Fault.PREFILL:
            legs = [each for each in attempts if each.is_prefill]
            computed = sum(each.fault not in (Fault.UNREACHABLE, Fault.BUSY) for each in legs)
            return computed < MAX_FAILURES
        attempts = [each for each in attempts if not each.is_prefill]
        if fault in (Fault.ERROR, Fault.TIMEOUT):
            failures = sum(each.fault in (Fault.ERROR, Fault.TIMEOUT) for each in attempts)
            return failures < MAX_FAILURES and self._saved_retries >= 1
        final = (each for each in attempts if each.node_barred_until == math.inf)
        return sum(each.fault is not Fault.UNREACHABLE for each in final) < MAX_REFUSING_NODES

    def allows_split(self, request: Request) -> bool:
        """After a failed transfer, or a prefill node's error, the decode node does it all."""
        harmless = None, Fault.UNREACHABLE, Fault.BUSY
        legs = (each for each in request.attempts if each.is_prefill or each.fault is Fault.PREFILL)
        return all(each.fault in harmless for each in legs)

    def failed_prefills(self, request: Request) -> set[Node]:
        return {each.node for each in request.attempts if each.is_prefill and each.fault}

    def record_retry(self, after: Attempt) -> None:
        self.retries += 1
        self._saved_retries -= after.fault in (Fault.ERROR, Fault.TIMEOUT)


def _doubt(attempt: Attempt) -> _Doubt | None:
    """What counts against the attempt's node if another one serves the request."""
    if attempt.decision is None or attempt.reason is Reason.PINNED:
        return None  # not every engine has every route, and only one has a stored response
    if attempt.fault not in (Fault.DENIED, Fault.ERROR, Fault.TIMEOUT):
        return None
    state = State.REFUSING if attempt.fault is Fault.DENIED else State.FAILING
    evidence = f"{attempt.evidence}, and other nodes serve the same requests"
    return _Doubt((state, evidence), attempt.started_at, attempt.failed_at)


def _kinds(request: Request) -> tuple[int, int]:
    """A node denies a request for its credentials, path or model, and fails it for its prompt."""
    credentials = request.headers.get("authorization"), request.headers.get("x-api-key")
    prompt = request.parsed.prompt.hashes[-1] if request.parsed else 0
    return hash((*credentials, request.path, request.model)), prompt
