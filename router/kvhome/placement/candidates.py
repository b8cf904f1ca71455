"""Which nodes a turn may go to, and which of those are worth pricing."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kvhome.errors import Refusal
from kvhome.placement.node import Node
from kvhome.placement.state import FleetState
from kvhome.prompt.client_id import ClientId
from kvhome.prompt.fingerprint import Fingerprint

# Among so many nodes one is all but sure to be free, so a larger fleet costs a decision no more.
SAMPLE_NODES = 10


class Needs(NamedTuple):
    """What a node must be, to be given a request."""

    model: str | None
    excluded: Collection[Node] = ()
    # Its prompt and its answer together, by estimate.
    tokens: float = 0.0
    # A node that may serve it even while it drains.
    kept: str | None = None

    def allow(self, node: Node) -> bool:
        drained = node.draining and (node.name != self.kept or node.closed)
        return node not in self.excluded and not (drained or node.health.unavailable)


def eligible(state: FleetState, needs: Needs) -> Sequence[Node]:
    """Never empty."""
    serving = [node for node in state.nodes.values() if node.serves(needs.model)]
    if not serving and state.nodes:
        raise unknown_model(state)
    if not (allowed := list(filter(needs.allow, serving))):
        raise Refusal(503, "No node can take the request: each is down, asleep or draining.")
    # If all look unhealthy, the health checks are as likely at fault as the engines.
    nodes = [node for node in allowed if node.health.usable] or allowed
    # If it seems to fit nowhere, the estimate may be wrong, and an engine will say.
    limits = [node.context_tokens(needs.model) for node in nodes]
    wanted = min(needs.tokens, max(limits))
    return [node for node, limit in zip(nodes, limits, strict=True) if limit >= wanted]


def shortlist(state: FleetState, needs: Needs, holders: Iterable[str], lot: int) -> Sequence[Node]:
    """The eligible ones among the holders, and a sample of the rest that the lot picks."""
    if len(state.nodes) <= SAMPLE_NODES:
        return eligible(state, needs)

    def fit(node: Node) -> bool:
        able = node.serves(needs.model) and node.context_tokens(needs.model) >= needs.tokens
        return able and node.health.usable and needs.allow(node)

    ring, start = state.nodes.values(), lot % len(state.nodes)
    sample = islice(filter(fit, chain(islice(ring, start, None), ring)), SAMPLE_NODES)
    named = filter(fit, filter(None, map(state.nodes.get, holders)))
    return list(dict.fromkeys(chain(named, sample))) or eligible(state, needs)


def by_hash(nodes: Iterable[Node], prompt: Fingerprint, client: ClientId, home: str | None) -> Node:
    """The same on every replica, with nothing shared between them."""
    if client.hash and not client.may_be_shared:
        return min(nodes, key=lambda node: rendezvous(client.hash, node))
    # A plain prompt has no opening that stays the same as it grows.
    kept = None if prompt.replies else home
    return min(nodes, key=lambda node: (node.name != kept, rendezvous(prompt.opening, node)))


def rendezvous(lot: int, node: Node) -> int:
    return xxh3_64_intdigest(node.name.encode(), lot)


def unknown_model(state: FleetState) -> Refusal:
    known = ", ".join(sorted({name for node in state.nodes.values() for name in node.models or ()}))
    return Refusal(404, f"The model does not exist. Known models: {known}.")


def listed_models(state: FleetState, name: str = "") -> object:
    """The answer to /v1/models, or to /v1/models/NAME. Each has the longest context on offer."""
    offers = [
        (node.health.usable and not node.draining, node.context_tokens(model), model, entry)
        for node in state.nodes.values()
        if not node.health.unavailable
        for model, entry in (node.models or {}).items()
    ]
    models = {
        model: {**entry, "max_model_len": tokens if tokens < math.inf else None}
        for _, tokens, model, entry in sorted(offers, key=lambda offer: offer[:2])
    }
    if name and name not in models:
        raise unknown_model(state)
    return models[name] if name else {"object": "list", "data": list(models.values())}
