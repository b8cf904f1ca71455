"""Whether another node should compute a turn's prompt, and hand it to the node that answers."""

from collections.abc import Iterable
from typing import NamedTuple

from kvhome.placement.candidates import rendezvous
from kvhome.placement.cost import CostEstimate, CostModel
from kvhome.placement.decision import Decision, Placer
from kvhome.placement.node import Node, Role
from kvhome.placement.prefix_match import PrefixMatch
from kvhome.placement.rates import Rates


class Split(NamedTuple):
    prefill: CostEstimate
    # What is then left for the decode node to do.
    decode: CostEstimate


def plan_split(
    placer: Placer, decision: Decision, nodes: Iterable[Node], now: float
) -> Split | None:
    """With the best of these nodes, if that costs less than the decision as it stands."""
    state, prompt, home = placer.state, decision.prompt, decision.node
    forced = placer.handoff == "sglang" and home.role is Role.DECODE
    # Only its own node has a stored response's history, and a hand-off serves one answer.
    if not forced and (placer.handoff == "sglang" or prompt.previous_response or not prompt.single):
        return None
    roles = (Role.PREFILL,) if forced else (Role.PREFILL, Role.BOTH)
    able = [
        node
        for node in nodes
        if node.role in roles and node is not home and node.in_service and node.serves(prompt.model)
        if forced or node.context_tokens(prompt.model) > decision.prompt_tokens
    ]
    if not able:
        return None

    previous, fleet = decision.lineage.previous, state.rates.of(prompt.model)
    match = PrefixMatch(prompt, previous, state, now)
    density = decision.prompt_tokens / max(1, prompt.size)
    # A session with a home pays for leaving it, just as it would for a move.
    own = home.name if decision.warm_home is home else None
    pricer = CostModel(
        placer.demand(decision.prompt_tokens, density, match, own, able, now), fleet, now
    )

    def priced(node: Node, held_size: int) -> CostEstimate:
        rates = state.rates.of(prompt.model, node.name)
        price = pricer.price(node, rates, held_size)
        return price._replace(cost_seconds=price.cost_seconds + _delay_to_others(price, rates, now))

    prefill = min(
        (priced(node, match.size_on(node)) for node in able),
        key=lambda each: (each.cost_seconds, rendezvous(decision.lineage.session, each.node)),
    )
    rates = state.rates.of(prompt.model, home.name)
    arrives_share = fleet.pool_hit_share.value if placer.handoff == "pool" else 1.0
    decode = _after_handoff(decision, rates, arrives_share)
    split_seconds = prefill.cost_seconds + decode.first_token_seconds
    # The decision's own price was made before its work was queued on its node.
    chosen = decision.chosen
    whole_seconds = chosen.first_token_seconds - fleet.overhead_seconds.value
    whole_seconds += pricer.compute_charge(chosen.cached_tokens) + _delay_to_others(
        chosen, rates, now
    )
    return Split(prefill, decode) if forced or split_seconds < whole_seconds else None


def _after_handoff(decision: Decision, rates: Rates, arrives_share: float) -> CostEstimate:
    """The node fetches what it lacks, and computes whatever does not arrive."""
    chosen, tokens = decision.chosen, decision.prompt_tokens
    lacking = max(0.0, tokens - chosen.local_tokens)
    cached = chosen.local_tokens + lacking * arrives_share
    prefill = rates.prefill_seconds(cached, tokens)
    load = rates.load_seconds(lacking * arrives_share, handed_off=True)
    # What is queued there now will have shrunk by the time that the first leg ends.
    seconds = rates.overhead_seconds.value + load + prefill
    return CostEstimate(
        chosen.node, seconds, 0.0, chosen.local_tokens, lacking, cached, prefill, load, seconds
    )


def _delay_to_others(price: CostEstimate, rates: Rates, now: float) -> float:
    """Its prefill stalls the node's streams, all at once, and holds up the turns that arrive.

    A decode node is there for streams, so it is taken to have some even while it is idle.
    """
    node, seconds = price.node, price.prefill_seconds
    has_streams = node.role is Role.DECODE or (node.role is Role.BOTH and node.ledger.requests > 1)
    arrivals = node.ledger.arrivals_per_second(now) * seconds * rates.blocking.value
    return seconds * (has_streams + arrivals / 2)
