"""Which nodes a turn may go to, and which of those are worth pricing."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice

from xxhash import xxh3_64_intdigest

from kvhome.errors import Refusal
from kvhome.placement.node import Node
from kvhome.placement.state import FleetState
from kvhome.prompt.client_id import ClientId
from kvhome.prompt.fingerprint import Fingerprint

# Among so many nodes one is all but sure to be free, so a larger fleet costs a decision no more.
SAMPLE_NODES = 10


def eligible(
    state: FleetState, model: str | None, tried: Collection[Node], kept: str | None
) -> Sequence[Node]:
    """Never empty. `kept` names a node that may serve the turn even while it drains."""
    nodes = state.nodes.values()
    serving = [node for node in nodes if node.serves(model)]
    if not serving and nodes:
        raise unknown_model(state)
    open_nodes = [node for node in serving if _is_open(node, tried, kept)]
    if not open_nodes:
        raise Refusal(503, "No node can take the request: each is down or draining.")
    # If all look unhealthy, the health checks are as likely at fault as the engines.
    return [node for node in open_nodes if node.fault is None] or open_nodes


def shortlist(
    state: FleetState,
    model: str,
    tried: Collection[Node],
    kept: str | None,
    holders: Iterable[str],
    lot: int,
) -> Sequence[Node]:
    """The eligible ones among the holders, and a sample of the rest that the lot picks."""
    if len(state.nodes) <= SAMPLE_NODES:
        return eligible(state, model, tried, kept)

    def fit(node: Node) -> bool:
        return node.fault is None and node.serves(model) and _is_open(node, tried, kept)

    ring, start = state.nodes.values(), lot % len(state.nodes)
    sample = islice(filter(fit, chain(islice(ring, start, None), ring)), SAMPLE_NODES)
    named = filter(fit, filter(None, map(state.nodes.get, holders)))
    return list(dict.fromkeys(chain(named, sample))) or eligible(state, model, tried, kept)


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


def _is_open(node: Node, tried: Collection[Node], kept: str | None) -> bool:
    return node not in tried and (not node.draining or (node.name == kept and not node.closed))
