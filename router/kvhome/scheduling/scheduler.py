"""Whether a request goes now, waits or is refused, and where.

The router and the simulation drive this same object. They hand it the time, tell it what happens
to each attempt, and call `step` when its alarm rings.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from kvhome.errors import Full, Refusal
from kvhome.placement import health
from kvhome.placement.decision import Placer, Reason
from kvhome.placement.health import STUCK, Fault, State
from kvhome.placement.node import Node
from kvhome.placement.reservation import Reservation
from kvhome.scheduling.admission import Admission, Limits
from kvhome.scheduling.deadlines import Deadlines
from kvhome.scheduling.quarantine import PromptQuarantine
from kvhome.scheduling.request import Attempt, Choice, Request, Sender, WaitReason
from kvhome.scheduling.retries import RetryPolicy

# A running session is cheap to serve and dear to lose, so it may wait this many times longer.
RUNNING_PATIENCE = 3
# An expected wait rests on learned rates, so it counts once this share of it has been seen.
SEEN_SHARE = 0.1
# The official SDKs ignore a longer Retry-After.
MAX_RETRY_SECONDS = 60
# A quick client can name a stored response before the replica that served it has told the others.
RESPONSE_WAIT_SECONDS = 0.5


class Wait(NamedTuple):
    reason: WaitReason
    # Requests that wait for the same thing form a line, and only its first is reconsidered.
    line: object
    # When that is, if nothing happens sooner; and when it is reconsidered wherever it stands.
    until: float
    deadline: float


class Scheduler:
    def __init__(self, placer: Placer, limits: Limits) -> None:
        self.placer, self.state = placer, placer.state
        self.admission, self.retries = Admission(limits), RetryPolicy()
        self.quarantine = PromptQuarantine(self.state)
        self.deadlines = Deadlines(limits, self._has_better_node)
        # Oldest first, each with the time at which it began to wait.
        self.waiting: dict[Request, tuple[Wait, float]] = {}
        # Asks for `step` to be called at this time, in place of any time asked for before.
        self.set_alarm: Callable[[float], None] = lambda when: None
        self._alarm_at = math.inf
        self.state.on_news = self._wake

    def place(self, request: Request, now: float) -> Attempt | None:
        """Raises `Refusal`. None says that the request waits, and `step` will give the answer."""
        answer = self._consider(request, now)
        if isinstance(answer, Choice):
            return self._dispatch(request, answer, now)
        self.waiting[request] = answer, now
        self._wake(min(answer.until, answer.deadline))
        return None

    def locate(self, request: Request, now: float) -> Choice:
        """Where a request that may not wait would go. Nothing changes."""
        choice = self._consider(request, now)
        assert isinstance(choice, Choice)
        return choice

    def step(self, now: float) -> list[tuple[Request, Attempt | Refusal]]:
        """The requests whose wait has ended, each with the attempt to make or the refusal."""
        ended: list[tuple[Request, Attempt | Refusal]] = []
        held_lines, self._alarm_at, alarm_at = set(), math.inf, math.inf
        for request, (wait, since) in list(self.waiting.items()):
            if wait.line in held_lines and now < wait.deadline:
                alarm_at = min(alarm_at, wait.deadline)
                continue
            answer: Choice | Wait | Refusal
            try:
                answer = self._consider(request, now)
            except Refusal as refusal:
                answer = refusal
            if isinstance(answer, Wait):
                self.waiting[request] = answer, since
                held_lines.add(answer.line)
                alarm_at = min(alarm_at, answer.until, answer.deadline)
            else:
                self._stop_waiting(request, now)
                result = (
                    self._dispatch(request, answer, now) if isinstance(answer, Choice) else answer
                )
                ended.append((request, result))
        self._wake(alarm_at)
        return ended

    def record_output(self, attempt: Attempt, streamed: bool, now: float) -> None:
        """The node has computed the prompt. Only in a stream is this the time that that took."""
        attempt.has_output = True
        if streamed:
            attempt.reservation.first_token(now)
        if attempt.decision:
            self.quarantine.record_success(attempt.decision.prompt.hashes[-1])
        attempt.node.health.record_success(attempt.started_at, now)
        self.retries.record_success(attempt, now)
        self.admission.release_body(attempt.request)
        self._wake()

    def record_fault(self, attempt: Attempt, fault: Fault, evidence: str, now: float) -> None:
        if attempt.fault:
            return
        attempt.fault, attempt.evidence, attempt.failed_at = fault, evidence, now
        node, working = attempt.node, attempt.node.ledger.requests > 1
        if fault is Fault.ERROR and attempt.decision and not attempt.has_output:
            prompt = attempt.decision.prompt.hashes[-1]
            self.quarantine.record_failure(prompt, node, attempt.started_at, now)
        if fault is not Fault.INVALID:
            node.health.failed_path = attempt.request.path
        node.health.record_fault(fault, evidence, working, now)
        self.retries.record_failure(attempt, working, now)

    def may_retry(self, request: Request, now: float) -> bool:
        """After a fault: whether to `place` the request again, or let the fault be its answer."""
        try:
            return self.retries.allows(request) and bool(self._consider(request, now))
        except Refusal:
            return False

    def finish(self, attempt: Attempt, now: float) -> None:
        """Frees the node's load, and corrects the map. A second call does nothing."""
        if attempt.has_output or (attempt.whole and not attempt.fault):
            from_engine = attempt.request.sender is not Sender.CLIENT
            attempt.reservation.settle(attempt.usage, now, from_engine)
        elif attempt.fault:
            attempt.reservation.retract(now)
        else:
            attempt.reservation.abandon(now)
        self._wake()

    def close(self, request: Request, now: float) -> None:
        """Ends a request that `admission` has let in, whatever it was doing."""
        if request in self.waiting:
            self._stop_waiting(request, now)
            self._wake()
        if request.attempts:
            self.finish(request.attempts[-1], now)
        self.admission.leave(request)

    def tidy(self, now: float) -> None:
        """Ends attempts that are overdue, and forgets old records. Call it every SWEEP_SECONDS."""
        for attempt in self.deadlines.overdue(now):
            if not attempt.awaiting_client:
                self._time_out(attempt, now)
            self.deadlines.watched.pop(attempt)()
        self.state.expire(now)
        self.quarantine.review(now)

    def _consider(self, request: Request, now: float) -> Choice | Wait:
        first = request.ready_at is None
        ready_at = request.ready_at = request.ready_at or now
        store, response = self.state.store, request.stored_response
        heard_by = ready_at + RESPONSE_WAIT_SECONDS
        unheard = response and response not in store.responses and len(store.replicas) > 1
        if unheard and request.may_wait and now < heard_by:
            return Wait(WaitReason.RESPONSE, response, heard_by, heard_by)

        excluded = {*request.out_of_reach(), *self.retries.ruled_out(request, self._nodes)}
        choice = self._best(request, excluded, now)
        if first:
            self._admit(request, choice, now)
        if choice.reason is not Reason.HOME and self.retries.doubts(request, choice.node):
            doubted = (node for node in self._nodes if self.retries.doubts(request, node))
            choice = self._other(request, excluded.union(doubted), now) or choice
        if self._paused_until(request, choice.node) > now:
            return self._wait_for_queue(request, choice, excluded, now)
        if choice.decision and request.may_wait:
            seconds = self.placer.hold_seconds(choice.decision, now - ready_at)
            if seconds:
                return Wait(WaitReason.RECOVERY, request, now + seconds, math.inf)
        return choice

    def _admit(self, request: Request, choice: Choice, now: float) -> None:
        """Once it is known whose turn this is: running sessions go before new ones."""
        self.retries.record_request()
        if (decision := choice.decision) is None:
            return
        if self.quarantine.is_barred(decision.prompt.hashes[-1], now):
            raise Refusal(422, "Engines have died on this prompt, so it is refused for now.")
        if decision.lineage.previous is None:
            self.admission.check_new_session(request, now)
        patience = self._patience_seconds(request)
        if self.deadlines.longest_wait_seconds >= SEEN_SHARE * patience:
            wait = self.placer.wait_seconds(request.model, now)
            if wait > patience:
                retry_seconds = min(MAX_RETRY_SECONDS, math.ceil(wait - patience))
                raise Full(
                    503, f"The fleet is full: the wait would be {wait:.0f} s.", retry_seconds
                )

    def _wait_for_queue(
        self, request: Request, choice: Choice, excluded: set[Node], now: float
    ) -> Choice | Wait:
        """The best node's queue is full. A session waits for it as long as a move would cost."""
        deadline = (request.ready_at or now) + self._patience_seconds(request)
        paused = [node for node in self._nodes if self._paused_until(request, node) > now]
        if other := self._other(request, excluded.union(paused), now):
            if choice.reason not in (Reason.HOME, Reason.HASHED):
                return other
            assert choice.decision and other.decision
            move_seconds = other.decision.chosen.cost_seconds - choice.decision.chosen.cost_seconds
            deadline = min(
                deadline, (request.ready_at or now) + max(health.BUSY_SECONDS, move_seconds)
            )
            if now >= deadline and choice.reason is Reason.HOME:
                moved = other.decision._replace(reason=Reason.MOVED_BUSY)
                return Choice(other.node, moved.reason, moved)
            if now >= deadline:
                return other
        if not request.may_wait:
            return choice
        if now >= deadline:
            raise Full(503, "The engines' queues are full. Try again shortly.")
        awaited = [choice.node] if other else [node for node in paused if node not in excluded]
        until = min(self._paused_until(request, node) for node in awaited)
        return Wait(WaitReason.BUSY, choice.node, until, deadline)

    def _best(self, request: Request, excluded: Collection[Node], now: float) -> Choice:
        if parsed := request.parsed:
            prompt, output_tokens = parsed.prompt, parsed.max_tokens or 0
            decision = self.placer.decide(
                prompt, parsed.client, now, excluded, output_tokens, request.lineage
            )
            request.lineage = decision.lineage
            return Choice(decision.node, decision.reason, decision)
        if request.stored_response:
            return Choice(self.placer.keeper(request.stored_response, excluded)[0], Reason.PINNED)
        return Choice(self.placer.idlest(request.model, excluded), Reason.LOAD)

    def _other(self, request: Request, excluded: Collection[Node], now: float) -> Choice | None:
        try:
            choice = self._best(request, excluded, now)
        except Refusal:
            return None
        return choice if choice.node.health.usable else None

    def _dispatch(self, request: Request, choice: Choice, now: float) -> Attempt:
        if request.attempts:
            self.retries.record_retry(request.attempts[-1])
        # A client that forwards by itself need not say when the first token comes.
        streamed = request.sender is not Sender.CLIENT and bool(
            request.parsed and request.parsed.streamed
        )
        reservation = Reservation(self.placer, choice.node, choice.decision, streamed, now)
        choice.node.health.record_dispatch(now)
        request.attempts.append(attempt := Attempt(request, *choice, reservation, now))
        return attempt

    def _time_out(self, attempt: Attempt, now: float) -> None:
        seconds = now - (attempt.heard_at if attempt.has_output else attempt.started_at)
        what = "no more output" if attempt.has_output else "no first token"
        self.record_fault(attempt, Fault.TIMEOUT, f"{what} in {seconds:.0f} s", now)
        node_health = attempt.node.health
        if node_health.usable and node_health.heard_at <= max(attempt.started_at, attempt.heard_at):
            node_health.take_out((State.FAILING, STUCK), now)

    def _has_better_node(self, attempt: Attempt, now: float) -> bool:
        excluded = {*attempt.request.out_of_reach(), *(a.node for a in attempt.request.attempts)}
        return self._other(attempt.request, excluded, now) is not None

    def _paused_until(self, request: Request, node: Node) -> float:
        own = (each.node_barred_until for each in request.attempts if each.node is node)
        return max([node.health.paused_until, *own]) if node.health.usable else 0.0

    def _patience_seconds(self, request: Request) -> float:
        running = request.lineage and request.lineage.previous
        return self.admission.limits.wait_seconds * (RUNNING_PATIENCE if running else 1)

    def _stop_waiting(self, request: Request, now: float) -> None:
        wait, since = self.waiting.pop(request)
        request.wait_seconds += now - since
        request.wait_reason = wait.reason

    def _wake(self, when: float = 0.0) -> None:
        """By default at once, since something has happened that a request may be waiting for."""
        if self.waiting and when < self._alarm_at:
            self._alarm_at = when
            self.set_alarm(when)

    @property
    def _nodes(self) -> Collection[Node]:
        return self.state.nodes.values()
