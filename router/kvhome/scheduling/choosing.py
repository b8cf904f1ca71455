"""The rules by which one request goes now or waits, in the order in which they apply."""

import math
from collections.abc import Collection

from msgspec.structs import replace

from kvhome.errors import Full, Refusal
from kvhome.placement import health
from kvhome.placement.decision import Decision, Placer, Reason
from kvhome.placement.node import Node, Role
from kvhome.scheduling.queue import Queue, RoomFor, Wait
from kvhome.scheduling.request import Choice, Request, Sender, WaitReason
from kvhome.scheduling.retries import RetryPolicy
from kvhome.scheduling.room import Room

# A quick client can name a stored response before the replica that served it has told the others.
RESPONSE_WAIT_SECONDS = 0.5
# The longest waiter is let in with at least this share of the fleet's time, room or no room.
LONGEST_WAITER_SHARE = 0.1
# Between these two waits the share grows to its most, since the SDKs give up after ten minutes.
LONG_SECONDS, TOO_LONG_SECONDS, MAX_SHARE_FACTOR = 120, 480, 8.5
# A replica leaves room to another whose longest waiter has waited this many times as long as its
# own, and some seconds more, since the news of it is late.
OTHERS_LEAD, OTHERS_LEAD_SECONDS = 1.25, 3
# The official SDKs ignore a longer Retry-After.
MAX_RETRY_SECONDS = 60
# A refused request keeps its place but cannot be let in while it is away, so it is asked to stay
# away only for this share of the time that it has waited.
AWAY_SHARE = 0.1
NO_PREFILL_NODE = "No prefill node can take the request, and SGLang's decode nodes cannot prefill."


class Chooser:
    def __init__(self, placer: Placer, retries: RetryPolicy, queue: Queue, room: Room) -> None:
        self._placer, self._state, self._nodes = placer, placer.state, placer.state.nodes.values()
        self._retries, self._queue, self._room = retries, queue, room
        # By what a line waits for, when its longest waiter was last let in.
        self._let_in_at: dict[object, float] = {}

    def choose(self, request: Request, now: float, deadline: float) -> Choice | Wait:
        """Raises `Refusal`, as it does for a request that would still wait at its deadline."""
        ready_at, may_wait = request.ready_at or 0.0, request.max_wait_seconds > 0
        store, response = self._state.store, request.stored_response
        unheard = response and response not in store.responses and len(store.replicas) > 1
        if unheard and may_wait and now < (heard_by := ready_at + RESPONSE_WAIT_SECONDS):
            return Wait(WaitReason.RESPONSE, response, heard_by, heard_by)

        excluded = {*request.out_of_reach(), *self._retries.ruled_out(request, self._nodes)}
        if self._placer.handoff == "sglang" and request.parsed:
            excluded.update(self._without_prefill(request))
        choice = self._best(request, excluded, now)
        if choice.reason is not Reason.HOME and self._retries.doubts(request, choice.node):
            doubted = {node for node in self._nodes if self._retries.doubts(request, node)}
            if other := self.other(request, excluded | doubted, now):
                choice, excluded = other, excluded | doubted

        answer: Choice | Wait = choice
        if choice.decision and self._room.applies_to(choice.decision, request.batch):
            answer = self._with_room(request, choice, choice.decision, excluded, now, deadline)
        if isinstance(answer, Choice) and self._paused_until(request, answer.node) > now:
            answer = self._with_queue_space(request, answer, excluded, now, deadline)
        if isinstance(answer, Choice) and answer.decision and now < deadline:
            seconds = self._placer.hold_seconds(answer.decision, now - ready_at)
            if seconds:
                answer = Wait(WaitReason.RECOVERY, request.model, now + seconds, deadline)

        if isinstance(answer, Choice):
            if request in self._queue.waits:
                self._note_let_in(request, now)
                if answer.decision:
                    self._room.record_let_in(answer.decision, now)
            return answer
        if not may_wait:
            return choice
        if now >= deadline:
            away_seconds = math.ceil(AWAY_SHARE * (now - ready_at))
            why = f"The fleet is full: it has had no room for {now - request.first_asked_at:.0f} s."
            raise Full(503, why, min(MAX_RETRY_SECONDS, max(1, away_seconds)))
        return answer

    def other(self, request: Request, excluded: Collection[Node], now: float) -> Choice | None:
        """The best node but for these, if there is a healthy one whose context is long enough."""
        try:
            choice = self._best(request, excluded, now)
        except Refusal:
            return None
        fit = choice.node.health.usable and choice.node not in self._too_short(request, choice)
        return choice if fit else None

    def _without_prefill(self, request: Request) -> Collection[Node]:
        """SGLang's decode nodes, if no prefill node can help them. They cannot do it themselves."""
        if request.sender is not Sender.ROUTER:
            why = (
                "With --handoff sglang a turn has two legs, which only HTTP and Generate can send."
            )
            raise Refusal(501, why)
        failed = self._retries.failed_prefills(request)
        serving = [node for node in self._nodes if node.serves(request.model)]
        if any(
            node.role is Role.PREFILL and node.in_service and node not in failed for node in serving
        ):
            return ()
        if serving and not any(node.role is Role.BOTH for node in serving):
            raise Refusal(503, NO_PREFILL_NODE)
        return [node for node in serving if node.role is Role.DECODE]

    def _too_short(self, request: Request, choice: Choice) -> set[Node]:
        if not (request.parsed and choice.decision):
            return set()
        model = request.parsed.prompt.model
        limits = {node: node.context_tokens(model) for node in self._nodes if node.serves(model)}
        tokens = choice.decision.prompt_tokens + (request.parsed.max_tokens or 0)
        wanted = min(tokens, max(limits.values(), default=0))
        return {node for node, limit in limits.items() if limit < wanted}

    def _best(self, request: Request, excluded: Collection[Node], now: float) -> Choice:
        if parsed := request.parsed:
            prompt, output_tokens = parsed.prompt, parsed.max_tokens or 0
            decision = self._placer.decide(
                prompt, parsed.client, now, excluded, output_tokens, request.lineage
            )
            return Choice(decision.node, decision.reason, decision)
        if request.stored_response:
            return Choice(self._placer.keeper(request.stored_response, excluded)[0], Reason.PINNED)
        return Choice(self._placer.idlest(request.model, excluded), Reason.LOAD)

    def _with_room(
        self,
        request: Request,
        choice: Choice,
        decision: Decision,
        excluded: set[Node],
        now: float,
        deadline: float,
    ) -> Choice | Wait:
        """A warm turn goes at once, to its home if no other node has room. A cold one queues."""
        excluded = excluded | self._too_short(request, choice) - {choice.node}
        cause = RoomFor(decision.prompt.model, frozenset(excluded))
        home = self._room.warm_home(decision)
        longest = self._queue.longest_for(cause)
        if request.batch and longest:  # so that it gives up its room
            return Wait(WaitReason.ROOM, cause, math.inf, deadline)
        has_home = home and home not in excluded and home.health.usable
        if (
            home
            and has_home
            and home.keeps(decision.lineage.session)
            and not self._room.has_outgrown(decision)
        ):
            stays = choice.node is home
            if stays or (not longest and self._room.free_at(choice.node, decision, now) <= now):
                return choice
            return self.other(request, set(self._nodes) - {home}, now) or choice

        forced_at = (
            self._forced_at(request, decision, cause, now) if request is longest else math.inf
        )
        until = forced_at if forced_at > now else math.inf
        # With its turn it may take room that is free. Once forced, it needs neither.
        tries = [False] * self._has_turn(request, cause, now) + [True] * (forced_at <= now)
        for forced in tries:
            found = self._node_with_room(request, choice, decision, excluded, now, forced)
            if isinstance(found, Choice):
                return found
            until = min(until, found)
        return Wait(WaitReason.ROOM, cause, until, deadline)

    def _has_turn(self, request: Request, cause: RoomFor, now: float) -> bool:
        longest = self._queue.longest_for(cause)
        is_next = self._queue.next_for(cause) in (None, request) or not (longest or request.batch)
        waited_seconds = now - min(request.first_asked_at, (longest or request).first_asked_at)
        lead_seconds = 0 if request.batch else OTHERS_LEAD * waited_seconds + OTHERS_LEAD_SECONDS
        return is_next and self._state.longest_wait_elsewhere(cause.model) <= lead_seconds

    def _node_with_room(
        self,
        request: Request,
        choice: Choice,
        decision: Decision,
        excluded: set[Node],
        now: float,
        forced: bool,
    ) -> Choice | float:
        """The best one, or else when to look again."""
        if self._room.free_at(choice.node, decision, now, forced) <= now:
            return choice
        # Replicas that cannot hear each other agree on a node only as long as each keeps to it.
        nodes = [choice.node] if choice.reason is Reason.HASHED else self._nodes
        serving = (node for node in nodes if node.serves(decision.prompt.model))
        times = {node: self._room.free_at(node, decision, now, forced) for node in serving}
        full = {node for node in self._nodes if times.get(node, math.inf) > now}
        if len(full) < len(self._nodes) and (other := self.other(request, excluded | full, now)):
            return _in_place_of(choice, other)
        return min((at for at in times.values() if at > now), default=math.inf)

    def _note_let_in(self, request: Request, now: float) -> None:
        cause = self._queue.waits[request][0].cause
        if request is self._queue.longest_for(cause):
            known = self._let_in_at.keys() & self._queue.causes()
            self._let_in_at = {each: self._let_in_at[each] for each in known} | {cause: now}

    def _forced_at(self, request: Request, decision: Decision, cause: RoomFor, now: float) -> float:
        """When the longest waiter's share of the fleet's time will have paid for its prefill."""
        since = max(self._let_in_at.get(cause, 0.0), request.first_asked_at)
        nodes = sum(node.health.usable for node in self._room.keepers(decision.prompt.model))
        lateness = (now - request.first_asked_at - LONG_SECONDS) / (TOO_LONG_SECONDS - LONG_SECONDS)
        share = LONGEST_WAITER_SHARE * (1 + (MAX_SHARE_FACTOR - 1) * min(1.0, max(0.0, lateness)))
        share *= max(1, nodes) / max(1, len(self._state.store.replicas))
        return since + self._room.cold_seconds(decision) / share

    def _with_queue_space(
        self, request: Request, choice: Choice, excluded: set[Node], now: float, deadline: float
    ) -> Choice | Wait:
        """The node's own queue is full. A session waits for it as long as a move would cost."""
        paused = [node for node in self._nodes if self._paused_until(request, node) > now]
        if other := self.other(request, excluded.union(paused), now):
            if choice.reason not in (Reason.HOME, Reason.HASHED):
                return _in_place_of(choice, other)
            assert choice.decision and other.decision
            move_seconds = other.decision.chosen.cost_seconds - choice.decision.chosen.cost_seconds
            patience = max(health.BUSY_SECONDS, move_seconds)
            if now >= (deadline := min(deadline, (request.ready_at or 0.0) + patience)):
                return _in_place_of(choice, other)
        awaited = [choice.node] if other else [node for node in paused if node not in excluded]
        until = min(self._paused_until(request, node) for node in awaited)
        return Wait(WaitReason.BUSY, choice.node, until, deadline)

    def _paused_until(self, request: Request, node: Node) -> float:
        until = node.health.paused_until
        for each in request.attempts:
            until = max(until, each.node_barred_until) if each.node is node else until
        return until if node.health.usable else 0.0


def _in_place_of(first: Choice, other: Choice) -> Choice:
    """A home that was passed over for being full looks to the placer like one that is down."""
    if other.decision and other.reason is Reason.MOVED_DOWN and first.reason is not other.reason:
        return Choice(
            other.node, Reason.MOVED_BUSY, replace(other.decision, reason=Reason.MOVED_BUSY)
        )
    return other
