"""How long a request can expect to wait, from how fast the queue has moved of late."""

import math

from kvhome.fleet.node import Node
from kvhome.fleet.state import FleetState
from kvhome.scheduling.deadlines import SWEEP_SECONDS
from kvhome.scheduling.request import Request, WaitReason
from kvhome.scheduling.waiting.gate import Gate
from kvhome.scheduling.waiting.queue import Need, Queue, Wait

# What has been seen of the queue fades over this many times the wait that is being asked about.
MEMORY_WAITS = 10
# The queue's pace is believed once it has been watched for this share of that wait.
WATCHED_SHARE = 0.5


class Forecast:
    """A wait that cannot be foreseen is given as 0, so nothing is done on a guess."""

    def __init__(self, state: FleetState, gate: Gate, queue: Queue, horizon_seconds: float) -> None:
        self._state, self._gate, self._queue = state, gate, queue
        self._horizon_seconds = max(horizon_seconds, SWEEP_SECONDS)
        # Both are by base model: for how long some request has waited for room, and the tokens of
        # the waiters that were let in meanwhile.
        self._watched_seconds: dict[str, float] = {}
        self._let_in_tokens: dict[str, float] = {}
        self._watched_at = math.inf

    def watch(self, now: float) -> None:
        seconds, self._watched_at = max(0.0, now - self._watched_at), now
        fading = math.exp(-seconds / (MEMORY_WAITS * self._horizon_seconds))
        for sums in (self._watched_seconds, self._let_in_tokens):
            for base in sums:
                sums[base] *= fading
        for base in {need.base for need in self._needs(WaitReason.ROOM)}:
            self._watched_seconds[base] = self._watched_seconds.get(base, 0.0) + seconds

    def record_let_in(self, request: Request, wait: Wait) -> None:
        need = wait.cause
        if isinstance(need, Need) and not request.batch:
            self._let_in_tokens[need.base] = self._let_in_tokens.get(need.base, 0.0) + need.tokens

    def in_queue(self, wait: Wait, now: float) -> float:
        """For a request that is about to join it."""
        need = wait.cause
        if not isinstance(need, Need):
            return 0.0
        if wait.reason is WaitReason.PREFILL:
            return self._for_prefill(need, now)
        seconds = self._watched_seconds.get(need.base, 0.0)
        if seconds < WATCHED_SHARE * self._horizon_seconds:
            return 0.0
        # A small prompt passes larger ones, so none holds it up by more than its own size.
        ahead = (each for each in self._needs(WaitReason.ROOM) if each.base == need.base)
        tokens = need.tokens + sum(min(each.tokens, need.tokens) for each in ahead)
        return seconds * tokens / max(1.0, self._let_in_tokens.get(need.base, 0.0))

    def on_node(self, node: Node, base: str, own_seconds: float, now: float) -> float:
        """Behind the prefills that the node has already, for one that takes `own_seconds`."""
        rates, load = self._state.rates.of(base, node.name), node.load
        backlog_seconds = load.backlog_seconds(now)
        if not backlog_seconds or rates.prefill_seconds_per_token.guessed:
            return 0.0
        return rates.delay_seconds(backlog_seconds, load.prefills, own_seconds)

    def _for_prefill(self, need: Need, now: float) -> float:
        nodes = self._gate.nodes_for(need)
        if not nodes or self._state.rates.of(need.base).prefill_seconds_per_token.guessed:
            return 0.0
        return min(node.load.backlog_seconds(now) for node in nodes)

    def _needs(self, reason: WaitReason) -> list[Need]:
        return [
            need
            for request, need in self._queue.waiters()
            if not request.batch and self._queue.waits[request].wait.reason is reason
        ]
