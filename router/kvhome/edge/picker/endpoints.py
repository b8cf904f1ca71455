"""Nodes as a gateway names them: by IP address and port."""

import ipaddress
from collections.abc import Collection, Iterable
from functools import lru_cache

from yarl import URL

from kvhome.errors import Refusal
from kvhome.placement.decision import Decision, Placer, Reason
from kvhome.placement.node import Node
from kvhome.plumbing.address import Address


def endpoint_of(node: Node) -> str | None:
    """None if a gateway cannot be sent there. The ranks of an engine have the same one."""
    return _endpoint(node.url)


def outside(nodes: Collection[Node], subset: Iterable[str] | None) -> set[Node]:
    """The nodes that may not be picked."""
    unnamed = {node for node in nodes if endpoint_of(node) is None}
    if nodes and len(unnamed) == len(nodes):
        raise Refusal(503, "A gateway needs nodes whose URLs are an IP address and a port.")
    if subset is None:
        return unnamed
    wanted = {_endpoint(f"http://{entry}") for entry in subset}
    return unnamed | {node for node in nodes if endpoint_of(node) not in wanted}


def fallback_for(decision: Decision, placer: Placer, excluded: Collection[Node]) -> Node | None:
    """One only, since a request that an engine never answered may be what killed it."""
    if decision.reason is Reason.PINNED:
        return None
    picked, second = decision.node, decision.runner_up and decision.runner_up.node
    try:
        nodes = placer.eligible(decision.prompt.model, {*excluded, picked})
    except Refusal:
        return None
    # It will be sent the same headers, which name the rank.
    others = [node for node in nodes if node.rank == picked.rank and node.fault is None]
    return min(others, key=lambda node: (node is not second, node.ledger.requests), default=None)


def is_at(node: Node, endpoint: str) -> bool:
    return endpoint_of(node) == _endpoint(f"http://{endpoint}")


@lru_cache(maxsize=2**14)
def _endpoint(text: str) -> str | None:
    try:
        url = URL(text)
        host = ipaddress.ip_address(url.host or "")
    except ValueError:
        return None
    return str(Address(str(host), url.port)) if url.port and url.path == "/" else None
