"""Whether a request goes now, waits or is refused, and where.

The router and the simulation drive this same object. They hand it the time, tell it what happens
to each attempt, and call `step` when its alarm rings.
"""

import math
from collections.abc import Callable
from itertools import chain, islice

from msgspec.structs import replace

from kvhome.errors import Full, Refusal
from kvhome.fleet.cache import Owner
from kvhome.fleet.health import STUCK, Fault, State
from kvhome.index.lineage import identify
from kvhome.index.prefix_match import inherited_size
from kvhome.index.store import next_version
from kvhome.prompt.parts import BYTES_PER_TOKEN
from kvhome.scheduling.admission import Admission, Limits
from kvhome.scheduling.attempt import Attempt, Failure
from kvhome.scheduling.billing import billed, output_so_far
from kvhome.scheduling.deadlines import Deadlines
from kvhome.scheduling.node_selection import NO_PREFILL_NODE, NodeSelector
from kvhome.scheduling.overflow.rule import Overflow
from kvhome.scheduling.placement.decision import Placer, Reason
from kvhome.scheduling.placement.reservation import (
    OverflowReservation,
    PrefillReservation,
    Reservation,
)
from kvhome.scheduling.placement.splitting import Splitter
from kvhome.scheduling.quarantine import PromptQuarantine
from kvhome.scheduling.quotas import Quotas
from kvhome.scheduling.request import Choice, Request, Sender, WaitReason
from kvhome.scheduling.retries import RetryPolicy
from kvhome.scheduling.waiting.gate import Claim, Gate
from kvhome.scheduling.waiting.offers import Offers
from kvhome.scheduling.waiting.precedence import Precedence
from kvhome.scheduling.waiting.queue import Lane, Need, Queue, Wait, Waiter, first_by_base
from kvhome.v1.state_pb2 import Branch, QueuePosition

# A running session is cheap to serve and dear to lose, so it may wait this many times longer.
RUNNING_PATIENCE = 3
# An expected wait rests on learned rates, so it counts once this share of it has been seen.
SEEN_SHARE = 0.1
# The official SDKs ignore a longer Retry-After.
MAX_RETRY_SECONDS = 60
# A refused request keeps its place but cannot be let in while it is away, so it is asked to stay
# away only for this share of the time that it has waited.
AWAY_SHARE = 0.1
# What a waiter needs can change, as when others bring its beginning into a cache or a node becomes
# fit for it. So each sweep has this many looked at afresh, starting with the most out of date.
REFRESHED_PER_SWEEP = 8

Ended = tuple[Request, Attempt | Refusal]


class Scheduler:
    def __init__(self, placer: Placer, limits: Limits, set_alarm: Callable[[float], None]) -> None:
        """`set_alarm` asks for a call of `step` at this time, in place of any asked for before."""
        self.placer, self.state = placer, placer.state
        self.admission, self.retries = Admission(limits), RetryPolicy(placer.handoff)
        self.quarantine, self.quotas = PromptQuarantine(self.state), Quotas(self.state)
        self.deadlines = Deadlines(limits, self._has_better_node)
        self.queue = Queue(self.state.load)
        self.gate = Gate(placer, self.queue)
        self.room = self.gate.room
        self._precedence = Precedence(self.state, self.gate)
        self._selector = NodeSelector(placer, self.retries, self.gate)
        self.overflow = Overflow(placer, self._selector, self.gate, self.queue, limits)
        self._splitter = Splitter(placer)
        self._to_refresh: set[Request] = set()
        self._set_alarm = set_alarm
        self._alarm_at = math.inf
        self.state.changed.subscribe(self._schedule_step)

    def place(self, request: Request, now: float) -> Attempt | None:
        """Raises `Refusal`. None says that the request waits, and `step` will give the answer."""
        if request.ready_at is None:
            self._begin(request, now)
            if request.tenant.per_minute:
                self.quotas.take(request, _tokens_expected(request), now)
        answer = self._consider(request, now)
        if isinstance(answer, Choice):
            return self._dispatch(request, answer, now)
        queue = self.queue
        self.admission.check_wait(request, queue.requests_by_tenant, queue.bytes_by_tenant)
        queue.add(request, answer, now)
        if isinstance(answer.cause, Need):
            self.gate.record_held(request)
        self._schedule_step()
        return None

    def split(self, attempt: Attempt, now: float) -> Attempt | None:
        """The first leg, if another node should compute the prompt of an attempt not yet sent.

        If that leg fails, ask again. Raises `Refusal` if the turn must be split, and cannot be.
        """
        request, decision, handoff = attempt.request, attempt.decision, self.placer.handoff
        if attempt.provider or not (handoff.name and decision):
            return None
        unreachable = set(request.out_of_reach())
        nodes = (
            node
            for node in self.state.nodes.values()
            if node not in unreachable and self._splitter.can_help(node, decision)
        )
        able = self.retries.prefills_for(attempt, nodes, now)
        self._note_split(request)
        prefills = self.gate.first_legs(request, decision, able, now)
        split = self._splitter.plan(decision, prefills, now)
        if split is None:
            if handoff.must_split(attempt.node):
                self.record_refusal(attempt, "no prefill node could take it", now)
                raise Refusal(503, NO_PREFILL_NODE)
            if attempt.prefill:
                attempt.reservation.expect(decision.chosen, handed_off=False, now=now)
            attempt.follow(None, now)
            return None

        attempt.reservation.expect(split.decode, handed_off=True, now=now)
        first = replace(decision, chosen=split.prefill)
        held = PrefillReservation(self.placer, first, attempt.reservation, now)
        leg = Attempt(
            request, Choice(first.node, attempt.reason, first), held, now, is_prefill=True
        )
        request.attempts.insert(-1, leg)
        leg.node.health.record_dispatch(now)
        attempt.follow(leg, now)
        return leg

    def locate(self, request: Request, now: float) -> Choice:
        """Where a request that may not wait would go. It reserves nothing, and spends no rate."""
        self._begin(request, now)
        choice = self._consider(request, now)
        assert isinstance(choice, Choice)
        return choice

    def step(self, now: float) -> list[Ended]:
        """The requests whose wait has ended, each with the attempt to make or the refusal."""
        ended: list[Ended] = []
        self._alarm_at = math.inf
        offer_at = self._offer_openings(now, ended)
        recheck_at = self._recheck_overdue(now, ended)
        if ended:  # Those that have left may have changed what the rest can have.
            offer_at = now
        others_at = self._step_other_waiters(now, ended)
        self._schedule_step(min(offer_at, recheck_at, others_at))
        return ended

    def _offer_openings(self, now: float, ended: list[Ended]) -> float:
        """Offers the nodes to those that wait for room or time, in order. Gives when to repeat."""
        gate, queue = self.gate, self.queue
        lane_heads = queue.longest_of_each_lane()
        self._precedence.announce(lane_heads)
        offers = Offers(gate, now)

        longest = first_by_base(lane_heads, lambda request: request.first_asked_at)
        forced_at = {request: gate.forced_at(request, need) for request, need in longest.values()}
        forced = {request for request, when in forced_at.items() if when <= now}
        singled_out = forced | self._to_refresh

        def may_have_one_to_go(lane: Lane) -> bool:
            if not lane.needs.keys().isdisjoint(singled_out):
                return True
            return offers.may_fit(lane.summary.smallest_need)

        def may_go(request: Request, need: Need) -> bool:
            return request in singled_out or offers.may_fit(need)

        def order(waiter: Waiter) -> tuple[bool, Claim]:
            request, _ = waiter
            return request not in forced, gate.claim(request)

        waiters = queue.waiters_in(filter(may_have_one_to_go, queue.lanes))
        fitting = [waiter for waiter in waiters if may_go(*waiter)]
        turns_at = self._precedence.turns_at(fitting, now)
        for request, need in sorted(fitting, key=order):
            # Each request that is let in shrinks the offers, so `may_go` is asked again.
            if turns_at[request] <= now and may_go(request, need):
                self._reconsider(request, now, ended, request in forced)
            has_left_queue = request not in queue.waits
            if has_left_queue:
                offers.forget()
                if request in forced_at and not _has_overflowed(request):
                    gate.record_longest_let_in(need.base, now)

        times = chain(forced_at.values(), turns_at.values())
        next_at = min((when for when in times if when > now), default=math.inf)
        return max(min(next_at, offers.grow_at), math.nextafter(now, math.inf))

    def _recheck_overdue(self, now: float, ended: list[Ended]) -> float:
        """For the gate's waiters that are due to overflow or be refused. Gives when to repeat."""
        queue = self.queue
        due_lanes = (lane for lane in queue.lanes if lane.summary.recheck_by <= now)
        for request, _ in queue.waiters_in(due_lanes):
            if queue.waits[request].wait.recheck_by <= now:
                self._reconsider(request, now, ended)
        times = (lane.summary.recheck_by for lane in queue.lanes)
        return min((when for when in times if when > now), default=math.inf)

    def _step_other_waiters(self, now: float, ended: list[Ended]) -> float:
        """Those that wait for the same node or response go in order. Gives when to repeat."""
        waits, look_at = self.queue.waits, math.inf
        others = self.queue.others
        blocked: set[object] = set()
        for request in sorted(others, key=lambda each: (each.batch, each.first_asked_at)):
            wait = others[request]
            if wait.cause not in blocked or wait.recheck_by <= now:
                self._reconsider(request, now, ended)
                if request not in waits:
                    continue
                wait = waits[request].wait
                blocked.add(wait.cause)
                look_at = min(look_at, now if isinstance(wait.cause, Need) else wait.until)
            look_at = min(look_at, wait.recheck_by)
        return look_at

    def record_output(self, attempt: Attempt, streamed: bool, now: float) -> None:
        """The node has computed the prompt. Only in a stream is this the time that that took."""
        attempt.begin_output()
        if streamed:
            attempt.reservation.first_token(now)
        if attempt.provider:
            self.overflow.access.record_success(attempt, attempt.provider)
            self.admission.release_body(attempt.request)
            return
        if attempt.decision:
            self.quarantine.record_success(attempt.decision.prompt.hashes[-1])
        attempt.node.health.record_success(attempt.started_at, now)
        if attempt.is_prefill:
            attempt.request.attempts[-1].take_over(now)
        else:
            self.retries.record_success(attempt, now)
            self._count_move(attempt)
            self.admission.release_body(attempt.request)
        self._schedule_step()

    def record_fault(
        self, attempt: Attempt, fault: Fault, evidence: str, now: float, asked_seconds: float = 0
    ) -> None:
        """`asked_seconds` is a provider's Retry-After."""
        if attempt.fault:
            return
        if attempt.provider:
            # Only a request that was turned away at no cost may try the same provider again.
            is_free = fault in (Fault.BUSY, Fault.UNREACHABLE)
            attempt.fail(Failure(fault, evidence, now, now if is_free else math.inf))
            self.overflow.access.record_failure(attempt, attempt.provider, asked_seconds, now)
            return
        node, working = attempt.node, attempt.node.load.requests > 1
        if fault is Fault.ERROR and attempt.decision and not attempt.has_output:
            prompt = attempt.decision.prompt.hashes[-1]
            self.quarantine.record_failure(prompt, node, attempt.started_at, now)
            if attempt.prefill:  # a transfer that fails shows as the decode node's error
                fault, evidence = Fault.PREFILL, f"given a hand-off, {evidence}"
                attempt.prefill.node.health.check_wanted.emit()
        if fault is not Fault.INVALID:
            node.health.failed_path = attempt.request.path
        node.health.record_fault(fault, evidence, working, now)
        barred_until = self.retries.barred_until(attempt, fault, working, now)
        attempt.fail(Failure(fault, evidence, now, barred_until))
        self.retries.record_failure(attempt)

    def record_refusal(self, attempt: Attempt, why: str, now: float) -> None:
        """The router cannot see the attempt through, for which its node is not to blame."""
        if attempt.failure is None:
            attempt.fail(Failure(Fault.BUSY, why, now, is_routers_own=True))

    def may_retry(self, request: Request, now: float) -> bool:
        """After a fault: whether to `place` the request again, or let the fault be its answer."""
        try:
            return self.retries.allows(request) and bool(self._consider(request, now))
        except Refusal:
            return False

    def finish(self, attempt: Attempt, now: float) -> None:
        """Frees the node's load, and corrects the map. A second call does nothing."""
        if attempt.ended_at:
            return
        attempt.end(now)
        if attempt.provider:
            self.overflow.settle(attempt, now)
        else:
            can_compute_alone = not self.placer.handoff.must_split(attempt.node)
            self.retries.avoidance.record(attempt, can_compute_alone, now)
        if attempt.has_output:
            from_engine = attempt.request.sender is not Sender.CLIENT
            attempt.reservation.settle(attempt.usage, now, from_engine)
        elif attempt.fault:
            attempt.reservation.retract(now)
        else:
            attempt.reservation.abandon(now)
        self._schedule_step()

    def close(self, request: Request, now: float) -> None:
        """Ends a request that `admission` has let in, whatever it was doing."""
        if request in self.queue.waits:
            self.queue.remove(request, now)
            self._schedule_step()
        self._note_split(request)
        kept = self._position_kept_for(request)
        for attempt in request.attempts:
            self.finish(attempt, now)
        if request.charged_tokens:
            self.quotas.settle(request, *_tokens_used(request), now)
        if request.attempts and request.attempts[-1].has_output:
            if kept and kept.waited_seconds:  # the same prompt, asked anew, starts at the back
                self._keep_position(kept, 0.0, now)
        elif request.wait_reason in (WaitReason.ROOM, WaitReason.PREFILL) and request.parsed:
            place = kept or QueuePosition(hash=request.parsed.prompt.hashes[-1])
            self._keep_position(place, now - request.first_asked_at, now)
        self.admission.leave(request)

    def sweep(self, now: float) -> None:
        """Ends attempts that are overdue, and forgets old records. Call it every SWEEP_SECONDS."""
        for attempt in self.deadlines.overdue(now):
            if not attempt.progress.awaits_client:
                self._time_out(attempt, now)
            self.deadlines.watched.pop(attempt)()
        self._meter_output(now)
        self.state.expire(now)
        self.quarantine.review(now)
        self.quotas.sweep(now)
        self.gate.review(now)
        if self.state.providers:
            self.overflow.sweep(now)
        most_out_of_date = islice(self.queue.waiters(), REFRESHED_PER_SWEEP)
        self._to_refresh = {request for request, _ in most_out_of_date}
        self._schedule_step()

    def give_up(self, now: float) -> None:
        """The router is about to cut the requests that are still open."""
        for request in self.admission.open:
            self.fail(request, Refusal(503, "The router stopped."), "the router stopped", now)

    def fail(self, request: Request, refusal: Refusal, why: str, now: float) -> None:
        """The request ends by the router's own fault, so it is free and no node is blamed."""
        if request.attempts and request.attempts[-1].is_complete:
            return
        request.stopped_with = refusal
        if request.attempts:
            self.record_refusal(request.attempts[-1], why, now)

    def _meter_output(self, now: float) -> None:
        watched = self.deadlines.watched
        running = {
            attempt.request: attempt
            for attempt in watched
            if "tokens" in attempt.request.tenant.per_minute and not attempt.is_prefill
        }
        outputs = {request: output_so_far(attempt, now) for request, attempt in running.items()}
        for request in self.quotas.meter(outputs, now):
            watched.pop(running[request])()

    def _consider(self, request: Request, now: float, forced: bool = False) -> Choice | Wait:
        """Raises `Refusal`, as it does for a request that would still wait at its deadline."""
        rule = self.overflow if self.state.providers else self._selector
        answer = rule.choose(request, now, forced)
        if isinstance(answer, Choice):
            return answer
        if now >= (deadline := self._deadline(request)):
            away_seconds = math.ceil(AWAY_SHARE * (now - (request.ready_at or 0.0)))
            why = f"The fleet is full: it has had no room for {now - request.first_asked_at:.0f} s."
            raise Full(503, why, min(MAX_RETRY_SECONDS, max(1, away_seconds)))
        return answer._replace(recheck_by=min(deadline, answer.recheck_by))

    def _begin(self, request: Request, now: float) -> None:
        request.ready_at = request.first_asked_at = now
        if (place := self._position_kept_for(request)) and place.waited_seconds:
            request.first_asked_at = place.used_at - place.waited_seconds
        tenant = request.tenant
        name_hash = tenant.key.hash("owner", tenant.name) if tenant.name else 0
        # A record holds the weight in single precision, and all replicas must see the same owner.
        weight = Branch(tenant_weight=tenant.weight).tenant_weight
        request.owner = Owner(name_hash, weight, request.batch)
        if request.parsed:
            request.base_model = self.state.base_of(request.parsed.prompt.model)
        self._identify_and_check(request, now)

    def _reconsider(
        self, request: Request, now: float, ended: list[Ended], forced: bool = False
    ) -> None:
        self._to_refresh.discard(request)
        try:
            answer = self._consider(request, now, forced)
        except Refusal as refusal:
            self.queue.remove(request, now)
            ended.append((request, refusal))
            return
        if isinstance(answer, Choice):
            if answer.reason is not Reason.OVERFLOW:
                self.overflow.forecast.record_let_in(request, self.queue.waits[request].wait)
            ended.append((request, self._dispatch(request, answer, now)))
        self.queue.remove(request, now)
        if isinstance(answer, Wait):
            self.queue.add(request, answer, now)

    def _identify_and_check(self, request: Request, now: float) -> None:
        """Finds the request's session. A full router refuses new sessions before running ones."""
        self.retries.record_request()
        if (parsed := request.parsed) is None:
            return
        if self.quarantine.is_barred(parsed.prompt.hashes[-1], now):
            raise Refusal(422, "Engines have died on this prompt, so it is refused for now.")
        request.lineage = identify(parsed.prompt, parsed.client, self.state.prefixes, now)
        if request.lineage.previous is None and not request.stored_response:
            self.admission.check_new_session(request, now)
        patience = self._patience_seconds(request)
        is_fleet_slow = self.deadlines.longest_wait_seconds >= SEEN_SHARE * patience
        if is_fleet_slow and not self.overflow.access.providers_for(request):
            wait = self.placer.wait_seconds(parsed.prompt.model, now)
            if wait > patience:
                retry_seconds = min(MAX_RETRY_SECONDS, math.ceil(wait - patience))
                raise Full(
                    503, f"The fleet is full: the wait would be {wait:.0f} s.", retry_seconds
                )

    def _dispatch(self, request: Request, choice: Choice, now: float) -> Attempt:
        if request.attempts:
            self.retries.record_retry(request.attempts[-1])
        # A client that forwards by itself need not say when the first token comes.
        streamed = request.sender is not Sender.CLIENT and bool(
            request.parsed and request.parsed.streamed
        )
        overflows = choice.reason is Reason.OVERFLOW
        if choice.decision and not overflows:
            self.gate.record_let_in(request, choice.decision)
        reservation = (OverflowReservation if overflows else Reservation)(
            self.placer,
            choice.node,
            choice.decision,
            streamed,
            now,
            request.first_asked_at,
            request.owner,
        )
        choice.node.health.record_dispatch(now)
        attempt = Attempt(request, choice, reservation, now)
        request.attempts.append(attempt)
        if overflows:
            self.overflow.reserve(attempt, now)
        return attempt

    def _note_split(self, request: Request) -> None:
        if request in self.gate.unsplit:
            self.gate.unsplit.remove(request)
            self._schedule_step()

    def _count_move(self, attempt: Attempt) -> None:
        if attempt.reason is Reason.MOVED_DRAIN and attempt.decision and not self.placer.has_pool:
            previous = attempt.decision.lineage.previous
            if previous and (home := self.state.nodes.get(previous.copies[0].node)):
                home.recomputed += 1

    def _time_out(self, attempt: Attempt, now: float) -> None:
        seconds = now - (attempt.progress.heard_at if attempt.has_output else attempt.started_at)
        what = "no more output" if attempt.has_output else "no first token"
        self.record_fault(attempt, Fault.TIMEOUT, f"{what} in {seconds:.0f} s", now)
        node_health = attempt.node.health
        last_heard_at = max(attempt.started_at, attempt.progress.heard_at)
        if node_health.usable and node_health.heard_at <= last_heard_at and not attempt.provider:
            node_health.take_out((State.FAILING, STUCK), now)

    def _has_better_node(self, attempt: Attempt, now: float) -> bool:
        excluded = {*attempt.request.out_of_reach(), *(a.node for a in attempt.request.attempts)}
        return self._selector.other(attempt.request, excluded, now) is not None

    def _position_kept_for(self, request: Request) -> QueuePosition | None:
        places = self.state.store.places
        return places.get(request.parsed.prompt.hashes[-1]) if places and request.parsed else None

    def _keep_position(self, old: QueuePosition, waited_seconds: float, now: float) -> None:
        place = next_version(old)
        place.waited_seconds, place.used_at = waited_seconds, now
        self.state.store.write(place, now)

    def _deadline(self, request: Request) -> float:
        seconds = min(request.max_wait_seconds, self._patience_seconds(request))
        return (request.ready_at or 0.0) + seconds

    def _patience_seconds(self, request: Request) -> float:
        running = request.lineage and request.lineage.previous
        return self.admission.limits.wait_seconds * (RUNNING_PATIENCE if running else 1)

    def _schedule_step(self, when: float = 0.0) -> None:
        """Sets the alarm on which `step` is run. By default it rings at once, since something has
        happened that a request may be waiting for."""
        if self.queue.waits and when < self._alarm_at:
            self._alarm_at = when
            self._set_alarm(when)


def _has_overflowed(request: Request) -> bool:
    return bool(request.attempts and request.attempts[-1].provider)


def _tokens_expected(request: Request) -> float:
    """Of its prompt, that the turn before did not have. Never 0, so that it is settled."""
    if request.parsed and request.lineage:
        prompt = request.parsed.prompt
        return (
            1 + (prompt.size - inherited_size(prompt, request.lineage.previous)) / BYTES_PER_TOKEN
        )
    return 1 + request.body_bytes / BYTES_PER_TOKEN if request.computes else 0


def _tokens_used(request: Request) -> tuple[float, float]:
    """Its uncached input and output together, and its output alone."""
    if not request.attempts:
        return 0, 0
    last = request.attempts[-1]
    prompt_tokens, cached_tokens, output_tokens, _ = billed(last).usage
    if not (last.fault or last.has_output or output_tokens):
        # Its client left in prefill, which must not be a way around the rate.
        return request.charged_tokens - request.charged_output_tokens, 0
    if cached_tokens is None:
        cached_tokens = round(last.decision.chosen.cached_tokens) if last.decision else 0
    input_tokens, parsed = max(0, (prompt_tokens or 0) - cached_tokens), request.parsed
    if parsed and parsed.in_background and last.has_output and last.usage.output_tokens is None:
        return input_tokens + (parsed.max_tokens or 0), 0  # The engine goes on with it unseen.
    return input_tokens + (output_tokens or 0), output_tokens or 0
