"""What a session with no home is charged for the sessions that each node has already."""

from collections.abc import Sequence

from kvhome.placement.cost import CostEstimate, Demand
from kvhome.placement.node import Node
from kvhome.placement.prefix_map import LIVE_SECONDS, PrefixMap
from kvhome.placement.rates import Rates

# For each mean working set that a node has beyond the emptiest, so many times a whole prefill.
# A crowd is easy to leave with a pool, and worst where it pushes live sessions out of the cache.
CROWDING_WITH_POOL = 1.5
CROWDING = 3
CROWDING_WHEN_EVICTING = 10
# A prefix that many share is paid for once a node, so it is no reason to pile them on one. What a
# node gains by holding it fades away between these two excesses.
TOLERATED, INTOLERABLE = 0.15, 0.3
# Padding for the mean on an empty fleet, in sessions: two share a node before the next spills.
EMPTY_FLEET_SESSIONS = 4
# A node that has just joined takes this long to be given a full share of the sessions.
FILL_SECONDS = 300


def spread(
    prices: Sequence[CostEstimate], demand: Demand, fleet: Rates, known: PrefixMap, now: float
) -> list[CostEstimate]:
    nodes = [each.node for each in prices]
    sets = [size * demand.tokens_per_byte for size in working_sets(nodes, known, now)]
    own_tokens = sum(known.working_set[node.name] for node in nodes) * demand.tokens_per_byte
    # It will probably grow to be like the others.
    usual_tokens = own_tokens / max(1, sum(known.residents[node.name] for node in nodes))
    tokens = max(1.0, demand.tokens, usual_tokens)
    mean = own_tokens / len(nodes) + EMPTY_FLEET_SESSIONS * tokens
    seconds = _crowding(nodes, demand, now) * fleet.prefill_seconds(0, tokens)

    least_set, least_held = min(sets), min(each.local_tokens for each in prices)
    charged = []
    for each, working_set in zip(prices, sets, strict=True):
        excess = (working_set - least_set) / mean
        charge = excess * seconds
        if excess > TOLERATED:
            gain = demand.multiple * fleet.prefill_seconds(least_held, each.local_tokens)
            charge += gain * (excess - TOLERATED) / (INTOLERABLE - TOLERATED)
        charged.append(CostEstimate(each.node, each.cost_seconds + charge, *each[2:]))
    return charged


def working_sets(nodes: Sequence[Node], known: PrefixMap, now: float) -> list[float]:
    """In bytes. A newcomer is also taken to have a share of a full one, which runs down."""
    sets = [known.working_set[node.name] for node in nodes]
    unfilled = [1 - ramp(node, now) for node in nodes]
    full_set = sum(sets) / max(1.0, len(nodes) - sum(unfilled))
    return [own + full_set * share for own, share in zip(sets, unfilled, strict=True)]


def ramp(node: Node, now: float) -> float:
    """How much of a full share of the sessions it is given, since it joined or came back."""
    joined_at = node.health.joined_at
    return min(1.0, max(0.0, (now - joined_at) / FILL_SECONDS)) if joined_at else 1.0


def _crowding(nodes: Sequence[Node], demand: Demand, now: float) -> float:
    if demand.pooled_size is not None:
        return CROWDING_WITH_POOL
    evicting = any(now - node.cache.horizon < 2 * LIVE_SECONDS for node in nodes)
    return CROWDING_WHEN_EVICTING if evicting else CROWDING
