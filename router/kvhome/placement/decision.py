"""The choice of a node for a turn. Deciding changes nothing; reserving does."""

import random
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from kvhome.errors import Refusal
from kvhome.placement.holdings import held_sizes, inherited_size
from kvhome.placement.lineage import Lineage, identify
from kvhome.placement.node import Node
from kvhome.placement.pricing import Demand, Price, price, spread
from kvhome.placement.rates import Rates
from kvhome.placement.state import SharedState
from kvhome.prompt.client_id import ClientId
from kvhome.prompt.fingerprint import Fingerprint
from kvhome.v1.state_pb2 import Branch, StoredResponse


class Reason(StrEnum):
    NEW = "new"  # a new conversation, on the least crowded node
    PREFIX = "prefix"  # a new conversation, on a node that holds its beginning
    HOME = "home"
    MOVED_BUSY = "moved-busy"  # waiting at home would have cost more
    MOVED_DRAIN = "moved-drain"
    MOVED_DOWN = "moved-down"  # home is unhealthy, gone, or without this model
    PINNED = "pinned"  # it names a response that this node keeps
    HASHED = "hashed"  # unknown, and other replicas cannot be told
    LOAD = "load"  # a route without affinity

    @property
    def moved(self) -> bool:
        return self.startswith("moved")


class Decision(NamedTuple):
    prompt: Fingerprint
    client: ClientId
    lineage: Lineage
    reason: Reason
    chosen: Price
    runner_up: Price | None
    prompt_tokens: float
    # The leading bytes that it shares with the request it follows from.
    inherited_size: int

    @property
    def node(self) -> Node:
        return self.chosen.node

    @property
    def session(self) -> str:
        return f"{self.lineage.session:016x}"


class Placer:
    def __init__(self, state: SharedState, has_pool: bool) -> None:
        self.state = state
        self.has_pool = has_pool
        self.rates: defaultdict[str, Rates] = defaultdict(Rates)

    def decide(
        self, prompt: Fingerprint, client: ClientId, now: float, tried: Collection[Node] = ()
    ) -> Decision:
        if prompt.previous_response:
            return self._pinned(prompt, client, now, tried)
        state = self.state
        lineage = identify(prompt, client, state.prefixes, now)
        previous = lineage.previous
        home = previous.copies[0].node if previous else None
        nodes = self.eligible(prompt.model, tried, home)
        rates = self.rates.get(prompt.model) or Rates()

        inherited = inherited_size(prompt, previous)
        held = held_sizes(prompt, previous, inherited, state, now)
        density = _tokens_per_byte(prompt, previous, rates)
        pooled = max([inherited, *held.values()]) if self.has_pool else None
        demand = Demand(prompt.size * density, density, held, pooled, home)

        prices = [price(demand, node, rates, now) for node in nodes]
        if not any(node.name == home for node in nodes):
            prices = spread(prices, demand, rates, state.prefixes)
        # Equal costs go home, then to the node that holds more. After that, replicas that see the
        # same empty fleet must not all pick the same node.
        lot = client.hash or prompt.opening
        if home is None and state.cut_off:
            prices.sort(key=lambda each: _rendezvous(lot, each.node))
        else:
            prices.sort(
                key=lambda each: (
                    each.cost_seconds,
                    each.node.name != home,
                    -each.local_tokens,
                    home or _rendezvous(lot, each.node),
                )
            )
        reason = self._reason(prices[0], home, nodes)
        runner_up = prices[1] if len(prices) > 1 else None
        return Decision(
            prompt, client, lineage, reason, prices[0], runner_up, demand.tokens, inherited
        )

    def eligible(
        self, model: str | None, tried: Collection[Node] = (), home: str | None = None
    ) -> Sequence[Node]:
        """Never empty. A draining node serves its own sessions until they have been carried."""
        nodes = self.state.nodes.values()
        serving = [node for node in nodes if node.serves(model)]
        if not serving and nodes:
            raise self.unknown_model()
        open_nodes = [
            node
            for node in serving
            if node not in tried
            and (not node.draining or (node.name == home and self.has_pool and not node.closed))
        ]
        if not open_nodes:
            raise Refusal(503, "No node can take the request: each is down or draining.")
        # If all look unhealthy, the health checks are as likely at fault as the engines.
        return [node for node in open_nodes if node.fault is None] or open_nodes

    def idlest(self, model: str | None, tried: Collection[Node] = ()) -> Node:
        nodes = self.eligible(model, tried)
        return min(nodes, key=lambda node: (node.ledger.in_flight, random.random()))

    def models(self) -> dict[str, Mapping[str, Any]]:
        listings = (node.models or {} for node in self.state.nodes.values())
        return {name: entry for listing in listings for name, entry in listing.items()}

    def unknown_model(self) -> Refusal:
        known = ", ".join(sorted(self.models()))
        return Refusal(404, f"The model does not exist. Known models: {known}.")

    def keeper(self, response: int, tried: Collection[Node] = ()) -> tuple[Node, StoredResponse]:
        """The one node that keeps a stored response, draining or not."""
        stored = self.state.responses.get(response)
        if stored is None or stored.node not in self.state.nodes:
            raise Refusal(404, "No stored response has that id.")
        if (node := self.state.nodes[stored.node]) in tried:
            raise Refusal(503, "The node that keeps that response is down.")
        return node, stored

    def _pinned(
        self, prompt: Fingerprint, client: ClientId, now: float, tried: Collection[Node]
    ) -> Decision:
        node, stored = self.keeper(prompt.previous_response, tried)
        previous = self.state.prefixes.branches.get((stored.session, stored.branch))
        rates = self.rates.get(prompt.model) or Rates()
        density = rates.tokens_per_byte.value
        demand = Demand(prompt.size * density, density, {}, None, node.name)
        lineage = Lineage(stored.session, stored.branch, previous)
        chosen = price(demand, node, rates, now)
        return Decision(prompt, client, lineage, Reason.PINNED, chosen, None, demand.tokens, 0)

    def _reason(self, chosen: Price, home: str | None, eligible: Sequence[Node]) -> Reason:
        if home is None:
            if self.state.cut_off:
                return Reason.HASHED
            return Reason.PREFIX if chosen.local_tokens else Reason.NEW
        node = self.state.nodes.get(home)
        if node is chosen.node:
            return Reason.HOME
        if node is not None and node.draining:
            return Reason.MOVED_DRAIN
        return Reason.MOVED_BUSY if node in eligible else Reason.MOVED_DOWN


def _tokens_per_byte(prompt: Fingerprint, previous: Branch | None, rates: Rates) -> float:
    if prompt.tokens:
        return prompt.tokens / prompt.size
    # A short prompt is mostly template, which says little about a long one.
    if previous is not None and previous.prompt_tokens and previous.sizes[-1] * 2 > prompt.size > 0:
        return previous.prompt_tokens / previous.sizes[-1]
    return rates.tokens_per_byte.value


def _rendezvous(lot: int, node: Node) -> int:
    return xxh3_64_intdigest(node.name.encode(), lot)
