"""What a turn would cost on each node, in seconds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvhome.placement.node import Node
from kvhome.placement.prefix_map import PrefixMap
from kvhome.placement.rates import Rates, prefill_work

# Computing burns the fleet's time as well as this turn's. With a pool there is less excuse.
COMPUTE_MULTIPLE = 3
COMPUTE_MULTIPLE_WITH_POOL = 6
# Small charges are stated as the time to compute so many tokens, which suits any hardware.
# A move leaves a second copy behind, so noise in the estimates must not cause one.
MOVE_TOKENS = 1000
# Each running request slows the steps of the others a little.
STREAM_TOKENS = 20
# A first token is late once it has taken this many times the usual.
PATIENCE = 3
# A working set 25% above the mean outweighs holding the whole of a new session's prompt.
CROWDING = 4
# Padding for that mean on an empty fleet, in sessions: two share a node before the next spills.
EMPTY_FLEET_SESSIONS = 4


class Price(NamedTuple):
    node: Node
    cost_seconds: float
    # What the cost was made from, to compare with what then happens.
    backlog_seconds: float
    local_tokens: float
    # Beyond the local ones: what the pool was given earlier, and how much it should still have.
    pool_tokens: float
    cached_tokens: float
    prefill_seconds: float


class Demand(NamedTuple):
    """What a turn needs."""

    tokens: float
    tokens_per_byte: float
    # Bytes by node, and in the pool, or None if there is no pool.
    held: Mapping[str, int]
    pooled: int | None
    home: str | None


def price(demand: Demand, node: Node, rates: Rates, now: float) -> Price:
    token_seconds = rates.prefill_seconds_per_token.value
    local = demand.held.get(node.name, 0) * demand.tokens_per_byte
    pool = max(0.0, (demand.pooled or 0) * demand.tokens_per_byte - local)
    cached = local + pool * min(1.0, rates.pool_hit_share.value)

    backlog = node.ledger.backlog_seconds(now, PATIENCE * rates.first_token_seconds.value)
    load = (cached - local) * token_seconds * rates.pool_cost_share.value
    prefill = prefill_work(cached, demand.tokens) * token_seconds
    multiple = COMPUTE_MULTIPLE if demand.pooled is None else COMPUTE_MULTIPLE_WITH_POOL
    charges = node.ledger.in_flight * STREAM_TOKENS
    if demand.home not in (None, node.name):
        charges += MOVE_TOKENS

    wait = max(backlog * rates.blocking.value, load)
    cost = wait + multiple * prefill + charges * token_seconds
    return Price(node, cost, backlog, local, pool, cached, prefill)


def spread(prices: Sequence[Price], demand: Demand, rates: Rates, known: PrefixMap) -> list[Price]:
    """Charges a session with no home for each node's working set.

    A prefix that many share is paid for once a node, so it is no reason to pile them on one.
    """
    sets = [known.working_set[each.node.name] * demand.tokens_per_byte for each in prices]
    # It will probably grow to be like the others.
    tokens = max(1.0, demand.tokens, sum(sets) / max(1, known.live_branches))
    seconds = COMPUTE_MULTIPLE * prefill_work(0, tokens) * rates.prefill_seconds_per_token.value
    charge = CROWDING * seconds / (sum(sets) / len(sets) + EMPTY_FLEET_SESSIONS * tokens)
    least = min(sets)
    return [
        each._replace(cost_seconds=each.cost_seconds + charge * (working_set - least))
        for each, working_set in zip(prices, sets, strict=True)
    ]


def learn(rates: Rates, price: Price, tokens: float, cached: float, seconds: float) -> None:
    """Gives a first-token time to the one rate that it says most about."""
    rates.first_token_seconds.add(seconds, 1)
    token_seconds = rates.prefill_seconds_per_token.value
    work = prefill_work(cached, tokens)
    loaded = min(price.pool_tokens, cached - price.local_tokens)
    beyond_prefill = max(0.0, seconds - work * token_seconds)
    if price.backlog_seconds > work * token_seconds:
        rates.blocking.add(min(beyond_prefill, price.backlog_seconds), price.backlog_seconds)
    elif price.backlog_seconds:
        return
    elif loaded > work:
        rates.pool_cost_share.add(beyond_prefill, loaded * token_seconds)
    else:
        rates.prefill_seconds_per_token.add(seconds, work)
