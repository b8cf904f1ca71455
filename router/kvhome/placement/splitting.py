"""Whether another node should compute a turn's prompt, and hand it to the node that answers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvhome.placement.candidates import rendezvous
from kvhome.placement.cost import MOVE_TOKENS, CostEstimate, CostModel, patience_seconds
from kvhome.placement.decision import Decision, Placer
from kvhome.placement.lateness import Lateness
from kvhome.placement.node import Node, Role
from kvhome.placement.prefix_match import PrefixMatch

# A split leaves a second copy behind, as a move does, and that takes room in the other node's
# cache. It is charged as a move, and as computing this share of the prompt's tokens.
COPY_SHARE = 0.04
# A prefill node's time is there to be used, so computing again what the turn's own node already
# holds is given only this share of the charge that it has in placement.
COMPUTE_SHARE = 0.2


class Split(NamedTuple):
    prefill: CostEstimate
    # What is then left for the decode node to do.
    decode: CostEstimate


class Splitter:
    def __init__(self, placer: Placer) -> None:
        self._placer, self._rates = placer, placer.state.rates
        # Only of models that an engine has served, since clients can make up names without end.
        self._lateness: dict[str, Lateness] = {}

    def plan(self, decision: Decision, nodes: Iterable[Node], now: float) -> Split | None:
        """With the best of these nodes, if that costs less than the decision as it stands."""
        model = decision.prompt.model
        least_seconds = patience_seconds(self._rates.of(model))
        lateness = self._lateness.get(model) or Lateness(least_seconds)
        split = self._best(decision, nodes, lateness, now)
        if model in self._rates.models:
            seconds = sum(leg.first_token_seconds for leg in split or [decision.chosen])
            self._lateness[model] = lateness.after(seconds, least_seconds)
        return split

    def _best(
        self, decision: Decision, nodes: Iterable[Node], lateness: Lateness, now: float
    ) -> Split | None:
        prompt, home, whole = decision.prompt, decision.node, decision.chosen
        tokens, sglang = decision.prompt_tokens, self._placer.handoff == "sglang"
        copy_tokens = MOVE_TOKENS + COPY_SHARE * tokens
        rates = self._rates.of(prompt.model, home.name)
        copy_seconds = rates.prefill_seconds(0, copy_tokens)
        forced = sglang and home.role is Role.DECODE
        # Only its own node has a stored response's history, and a hand-off serves one answer.
        allowed = not (sglang or prompt.previous_response) and prompt.single
        if not (forced or (allowed and whole.prefill_seconds > copy_seconds)):
            return None
        roles = (Role.PREFILL,) if forced else (Role.PREFILL, Role.BOTH)
        able = [
            node
            for node in nodes
            if node.role in roles and node is not home and node.in_service
            if node.serves(prompt.model) and (forced or node.context_tokens(prompt.model) > tokens)
        ]
        if not able:
            return None
        pricer, prefills = self._first_legs(decision, able, now)

        def cost(price: CostEstimate, own_seconds: float) -> float:
            """Of computing the prompt there, if the turn would then be as late as `own_seconds`."""
            compute = COMPUTE_SHARE * pricer.compute_charge(price.cached_tokens)
            others = self._delay_to_others(prompt.model, price, lateness, now)
            return price.first_token_seconds + lateness.charge(own_seconds) + compute + others

        def split_cost(split: Split) -> float:
            prefill, decode = split
            # At its own node's rate, or noise between the nodes' rates would be multiplied too.
            own_seconds = prefill.first_token_seconds - prefill.prefill_seconds
            own_seconds += rates.prefill_seconds(prefill.cached_tokens, tokens)
            # A cold prompt's transfer is the price of having roles, and is not held against it.
            own_seconds += decode.first_token_seconds * whole.cached_tokens / max(1.0, tokens)
            return cost(prefill, own_seconds) + decode.first_token_seconds + copy_seconds

        def rank(price: CostEstimate) -> tuple[float, int]:
            others = self._delay_to_others(prompt.model, price, lateness, now)
            return price.cost_seconds + others, rendezvous(decision.lineage.session, price.node)

        first = min(prefills, key=rank)
        split = Split(first, self._second_leg(decision, first.first_token_seconds))
        # The decision's own price was made before its work was queued on its node.
        pays = forced or split_cost(split) < cost(whole, whole.first_token_seconds)
        return split if pays else None

    def _first_legs(
        self, decision: Decision, nodes: Sequence[Node], now: float
    ) -> tuple[CostModel, list[CostEstimate]]:
        """As placement would price the turn on each, which gives them an affinity of their own."""
        prompt, tokens = decision.prompt, decision.prompt_tokens
        match = PrefixMatch(prompt, decision.lineage.previous, self._placer.state, now)
        demand = self._placer.demand(tokens, tokens / max(1, prompt.size), match, None)
        pricer = CostModel(demand, self._rates.of(prompt.model), now)
        return pricer, [
            pricer.price(node, self._rates.of(prompt.model, node.name), match.size_on(node))
            for node in nodes
        ]

    def _second_leg(self, decision: Decision, first_leg_seconds: float) -> CostEstimate:
        """The node fetches what it lacks, and computes whatever does not arrive."""
        whole, tokens, model = decision.chosen, decision.prompt_tokens, decision.prompt.model
        rates, by_pool = self._rates.of(model, whole.node.name), self._placer.handoff == "pool"
        lacking = max(0.0, tokens - whole.local_tokens)
        arriving = lacking * (self._rates.of(model).pool_hit_share.value if by_pool else 1.0)
        cached = whole.local_tokens + arriving
        prefill = rates.prefill_seconds(cached, tokens)
        load = rates.load_seconds(arriving, handed_off=True)
        # What is queued there now will have shrunk by the time that the first leg ends.
        backlog = max(0.0, whole.backlog_seconds - first_leg_seconds)
        seconds = rates.overhead_seconds.value + max(load, backlog * rates.blocking.value) + prefill
        return CostEstimate(
            whole.node,
            seconds,
            backlog,
            whole.local_tokens,
            lacking,
            cached,
            prefill,
            load,
            seconds,
        )

    def _delay_to_others(
        self, model: str, price: CostEstimate, lateness: Lateness, now: float
    ) -> float:
        """Its prefill holds up the turns that arrive, and stalls the node's streams, all at once.

        A decode node is there for streams, so it is taken to have some even while it is idle.
        """
        node, seconds, backlog = price.node, price.prefill_seconds, price.backlog_seconds
        blocking = self._rates.of(model, node.name).blocking.value
        arrivals_per_second = node.ledger.arrivals_per_second(now)
        waits = arrivals_per_second * blocking * seconds * (backlog + seconds / 2)
        if node.role is Role.PREFILL:  # whose turns are mostly late in any case
            return waits
        late = lateness.mean_charge(blocking * backlog, blocking * (backlog + seconds))
        has_streams = node.role is Role.DECODE or node.ledger.requests > 1
        return waits + seconds * (has_streams + arrivals_per_second * late)
