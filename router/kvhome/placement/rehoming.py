"""New homes for the branches of a draining node."""

from collections.abc import Collection

from kvhome.placement.node import Node
from kvhome.placement.prefix_map import BranchKey
from kvhome.placement.reservation import MAX_COPIES, amended
from kvhome.placement.state import SharedState
from kvhome.v1.state_pb2 import Branch, Copy

# Ample for carrying a node's sessions, and well within a patient rollout.
DRAIN_SECONDS = 120.0


def new_homes(state: SharedState, branch: Branch) -> list[Node]:
    return [
        node
        for node in state.nodes.values()
        if node.fault is None and not node.draining and node.serves(branch.model)
    ]


def best_home(state: SharedState, nodes: Collection[Node]) -> Node:
    return min(nodes, key=lambda node: state.prefixes.working_set[node.name])


def rehome(state: SharedState, key: BranchKey, node: Node, loaded_size: int, now: float) -> None:
    """Gives a node credit for a confirmed load, unless the branch has left by itself meanwhile."""
    latest = state.prefixes.branches.get(key)
    home = state.nodes.get(latest.copies[0].node) if latest and latest.copies else None
    if latest is None or home is None or not home.draining:
        return
    record = amended(latest)
    others = [copy for copy in latest.copies if copy.node != node.name]
    loaded = Copy(node=node.name, epoch=node.state.epoch, size=loaded_size)
    del record.copies[:]
    record.copies.extend([loaded, *others][:MAX_COPIES])
    state.write(record, now)
