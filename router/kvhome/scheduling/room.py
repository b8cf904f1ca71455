"""Whether a node has room for one more session.

When live sessions outgrow a cache, each evicts the next one's prefix, and hits go to nothing. So a
node is given a cold prompt only while its working set leaves room. That is the sessions which have
a request open on it, or have been idle for less than a learned time.

SGLang's decode nodes cannot prefill, so the caches that matter for their turns are those of the
prefill nodes. Such a decode node has room when a prefill node has.
"""

import math
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from kvhome.placement.cache import Entry, tokens_of
from kvhome.placement.cost import patience_seconds
from kvhome.placement.decision import Decision, Placer
from kvhome.placement.node import Node, Role
from kvhome.prompt.parts import BYTES_PER_TOKEN

# The rest of a cache is for replies, and for the growth of the sessions that it has.
FILL = 0.9
# A session is let in only if there is room for it to grow by so many usual turns.
GROWTH_TURNS = 4
# A node whose working set is over this share of its cache takes its cold prompts one at a time,
# each once the one before has the second share of its own time left.
TIGHT, OVERLAP = 0.5, 0.1
# While a node's link is busy for less than this share of its time, what it evicts is soon back.
SPARE_LINK_SHARE = 0.55
# That holds only while the pool has this share of what it was given. One miss is enough to end it.
MIN_POOL_HITS = 0.85
# And only while the node is behind by less than this many usual prompts, computed from nothing.
SPARE_BACKLOG_PROMPTS = 2
# A fleet is sized to use this share of its cache and of its time, which leaves room for bursts.
TARGET_USE = 0.8
# A cache that keeps less than this share of what it has room for is not worth protecting.
MIN_KEEPS_SHARE = 0.5


class Room:
    def __init__(self, placer: Placer) -> None:
        self._state, self._has_pool, self._handoff = placer.state, placer.has_pool, placer.handoff
        # By model, as of the last `review`: how long an idle session keeps its room.
        self.idle_seconds: dict[str, float] = {}
        # By model: until then, the waiter last let in may not yet have its prefill node.
        self._unplaced_until: dict[str, float] = {}

    def review(self) -> None:
        state, self.idle_seconds = self._state, {}
        for model in state.prefixes.pauses.keys() & state.rates.models.keys():
            nodes = self.keepers(model)
            capacities = [size for node in nodes if (size := node.cache.size_tokens) < math.inf]
            if not capacities:
                continue
            rates, pauses = state.rates.of(model), state.prefixes.pauses[model]
            tokens = max(1.0, pauses.usual_tokens)
            # As if there were no pool, which is only asked to help while its link has time.
            token_seconds = rates.prefill_seconds(0, tokens) / tokens
            capacity = sum(capacities) / len(capacities)
            self.idle_seconds[model] = pauses.worth_keeping(capacity, token_seconds)

    def keepers(self, model: str) -> list[Node]:
        """The nodes whose caches spare the model's turns from being computed again."""
        idle_role = Role.DECODE if self._handoff == "sglang" else Role.PREFILL
        nodes = self._state.nodes.values()
        return [node for node in nodes if node.role is not idle_role and node.serves(model)]

    def warm_home(self, decision: Decision) -> Node | None:
        """Where the turn needs no new room."""
        if not self._cannot_prefill(decision.node):
            return decision.warm_home
        return decision.node if any(_holds(n, decision) for n in self._prefills(decision)) else None

    def cold_seconds(self, decision: Decision) -> float:
        """How much of the fleet's time a turn with no warm home takes."""
        if self._cannot_prefill(decision.node):
            rates = self._state.rates.of(decision.prompt.model)
            return rates.prefill_seconds(0, decision.prompt_tokens)
        return decision.chosen.prefill_seconds + decision.chosen.load_seconds

    def for_first_leg(
        self, nodes: Sequence[Node], decision: Decision, now: float
    ) -> Sequence[Node]:
        """Those that hold the prefix or have room for it. If none does, it was let in anyway."""
        if not (self._cannot_prefill(decision.node) and self.applies_to(decision, batch=False)):
            return nodes
        prefills = [node for node in self._prefills(decision) if node in nodes]
        fit = [n for n in prefills if _holds(n, decision) or self.free_at(n, decision, now) <= now]
        return fit or nodes

    def record_let_in(self, decision: Decision, now: float) -> None:
        """A waiter takes its room on a prefill node only a moment later, with its first leg."""
        model = decision.prompt.model
        if self._cannot_prefill(decision.node) and model in self.idle_seconds:
            self._unplaced_until[model] = now + self._state.rates.of(model).overhead_seconds.value

    def nodes_needed(self, model: str, now: float) -> float:
        """To hold the working set and the waiting prompts, and to keep up with the prefill."""
        state = self._state
        nodes = [node for node in state.nodes.values() if node.serves(model)]
        capacities = [node.cache.capacity_tokens for node in nodes if node.holds_sessions_of(model)]
        tokens = sum(self.working_set_tokens(node, now) for node in nodes)
        tokens += round(state.waiting(model)[1] * state.rates.of(model).tokens_per_byte.value)
        for_room = tokens / (TARGET_USE * statistics.median_low(capacities or [math.inf]))
        prefilling = sum(node.ledger.prefill_share(now) for node in nodes)
        return max(for_room, prefilling * max(1, len(state.store.replicas)) / TARGET_USE)

    def working_set_tokens(self, node: Node, now: float) -> int:
        idle = [seconds for model, seconds in self.idle_seconds.items() if node.serves(model)]
        if not idle:  # no time can be learned without a cache's size, so all live sessions count
            return self._state.prefixes.working_set[node.name] // BYTES_PER_TOKEN
        return tokens_of(e for e in node.cache.since(now - max(idle)) if e.at_home)

    def limit_tokens(self, node: Node) -> float:
        """A stated size is believed once a miss has borne it out, or if none could."""
        cache = node.cache
        borne_out = cache.has_evicted or self._has_pool or self._handoff or not node.reports_cached
        protected = borne_out and cache.keeps_share >= MIN_KEEPS_SHARE
        return FILL * cache.capacity_tokens if protected else math.inf

    def applies_to(self, decision: Decision, batch: bool) -> bool:
        """Not if waiting would save no hits, or if it costs no more than a warm turn."""
        model = decision.prompt.model
        if not self.idle_seconds.get(model) or self._state.policy == "hash":
            return False
        held_tokens = 0 if self._cannot_prefill(decision.node) else decision.chosen.local_tokens
        new_tokens = decision.prompt_tokens - held_tokens
        is_slight = (
            not batch and new_tokens <= self._state.prefixes.pauses[model].usual_growth_tokens
        )
        return not is_slight and any(
            node.health.usable and decision.prompt_tokens <= node.cache.size_tokens
            for node in self.keepers(model)
        )

    def has_outgrown(self, decision: Decision) -> bool:
        """Whether it is so much longer than the turn before that it needs room of its own."""
        previous, pauses = (
            decision.lineage.previous,
            self._state.prefixes.pauses[decision.prompt.model],
        )
        had_tokens = previous.prompt_tokens or previous.expected_tokens if previous else 0
        return decision.prompt_tokens > 2 * had_tokens + GROWTH_TURNS * pauses.usual_growth_tokens

    def free_at(self, node: Node, decision: Decision, now: float, forced: bool = False) -> float:
        """When to look again whether the node can take it, which is `now` if it can.

        A `forced` prompt needs no room, and only waits for the cold one before it.
        """
        model, limit = decision.prompt.model, self.limit_tokens(node)
        if self._cannot_prefill(node):
            times = (self.free_at(each, decision, now, forced) for each in self._prefills(decision))
            return max(min(times, default=now), self._unplaced_until.get(model, now))
        growth_tokens = GROWTH_TURNS * self._state.prefixes.pauses[model].usual_growth_tokens
        needed = decision.prompt_tokens + growth_tokens
        if node.cache.total_tokens + needed <= TIGHT * limit:
            return now
        chosen, ledger = decision.chosen, node.ledger
        pooled = self._has_pool and chosen.cached_tokens > decision.prompt_tokens / 2
        if self._has_pool and self._pool_can_refill(node, model, now):
            return now
        idle_seconds, key = self.idle_seconds[model], decision.lineage[:2]
        active = [e for e in self._active(node, now - idle_seconds) if e.key != key]
        shared, shared_tokens = decision.shared
        needed -= shared_tokens if any(entry.shared == shared for entry in active) else 0
        tokens = tokens_of(active) + needed
        if tokens > limit and active and not forced:
            return max(active[0].used_at + idle_seconds, math.nextafter(now, math.inf))
        if tokens <= TIGHT * limit:
            return now
        patience = patience_seconds(self._state.rates.of(model, node.name))
        busy_seconds = ledger.link_seconds(now) if pooled else ledger.backlog_seconds(now, patience)
        allowed = max(patience, OVERLAP * self.cold_seconds(decision))
        return now + busy_seconds - allowed / 2 if busy_seconds > allowed else now

    def _active(self, node: Node, since: float) -> list[Entry]:
        """Oldest first. A prefill node's sessions are in use while they are on their own homes."""
        if node.role is not Role.PREFILL:
            return [entry for entry in node.cache.since(since) if entry.at_home]
        known, active = self._state.prefixes, []
        for entry in node.cache.since(min(since, node.cache.horizon)):
            branch = known.branches.get(entry.key)
            own = known.caches[branch.copies[0].node].entries.get(entry.key) if branch else None
            if own and own.at_home and own.used_at >= since:
                active.append(replace(entry, used_at=own.used_at))
        return sorted(active)

    def _cannot_prefill(self, node: Node) -> bool:
        return self._handoff == "sglang" and node.role is Role.DECODE

    def _prefills(self, decision: Decision) -> list[Node]:
        nodes = self.keepers(decision.prompt.model)
        return [node for node in nodes if node.role is Role.PREFILL and node.in_service]

    def _pool_can_refill(self, node: Node, model: str, now: float) -> bool:
        rates, ledger = self._state.rates.of(model), node.ledger
        usual_seconds = rates.prefill_seconds(0, self._state.prefixes.pauses[model].usual_tokens)
        return (
            rates.pool_hit_share.value > MIN_POOL_HITS
            and ledger.link_share(now) < SPARE_LINK_SHARE
            and ledger.backlog_seconds(now) <= SPARE_BACKLOG_PROMPTS * usual_seconds
        )


def _holds(node: Node, decision: Decision) -> bool:
    previous = decision.lineage.previous
    return previous is not None and node.cache.holds((previous.session, previous.branch))
