"""The fleet as the admin API shows it, and as `kvhome nodes` and `kvhome drain` read it."""

from typing import Literal

import msgspec

from kvhome.placement.node import Node
from kvhome.placement.state import PolicyName, SharedState


class DrainView(msgspec.Struct):
    """Summed over the replicas."""

    in_flight: int
    pending: int
    carried: int
    # Live sessions that still have their home here. They load on demand at their next turn.
    left: int
    # Replicas that may yet send the node a request.
    waiting_for: list[str]


class NodeView(msgspec.Struct):
    name: str
    url: str
    state: Literal["up", "down", "draining", "drained"]
    fault: str | None
    epoch: int
    models: list[str]
    sessions: int
    working_set_bytes: int
    in_flight: int
    backlog_seconds: float
    drain: DrainView | None


class FleetView(msgspec.Struct):
    replica: str
    replicas: list[str]
    # Why this replica cannot reach etcd, if it cannot. It then knows nothing of the others.
    etcd_fault: str | None
    nodes: list[NodeView]
    policy: PolicyName = "priced"


def view_node(node: Node, state: SharedState, in_touch: bool, now: float) -> NodeView:
    """`in_touch` says that etcd is reachable and has this replica's changes to the node."""
    drain = _view_drain(node, state) if node.draining else None
    safe = in_touch and drain and not (drain.waiting_for or drain.in_flight or drain.pending)
    return NodeView(
        name=node.name,
        url=node.url,
        state="drained" if safe else "draining" if drain else "down" if node.fault else "up",
        fault=node.fault,
        epoch=node.state.epoch,
        models=sorted(node.models or ()),
        sessions=state.prefixes.residents[node.name],
        working_set_bytes=state.prefixes.working_set[node.name],
        in_flight=node.ledger.in_flight,
        backlog_seconds=node.ledger.backlog_seconds(now, float("inf")),
        drain=drain,
    )


def _view_drain(node: Node, state: SharedState) -> DrainView:
    reports = {
        replica.id: report
        for replica in state.replicas.values()
        if (report := replica.drains.get(node.name)) and report.drain == node.state.drain
    }
    return DrainView(
        in_flight=sum(report.in_flight for report in reports.values()),
        pending=sum(report.pending for report in reports.values()),
        carried=sum(report.carried for report in reports.values()),
        left=state.prefixes.residents[node.name],
        waiting_for=[id for id in state.replicas if id not in reports or not reports[id].closed],
    )
