"""What replicas know in common. Each has a whole copy, and of two versions the greater wins."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from kvhome.placement.node import Node
from kvhome.placement.prefix_map import KEEP_SECONDS, PrefixMap
from kvhome.placement.rate_table import RateTable
from kvhome.placement.shared_load import SharedLoad
from kvhome.v1.state_pb2 import (
    Branch,
    Eviction,
    Learned,
    NodeState,
    Policy,
    Prefix,
    Replica,
    StoredResponse,
    Worker,
)

Record = (
    Branch | Prefix | StoredResponse | Eviction | Learned | NodeState | Replica | Worker | Policy
)
PolicyName = Literal["priced", "hash"]

# A client may come back to a stored response the next morning.
RESPONSE_SECONDS = 24 * 3600
MAX_RESPONSES = 200_000
MAX_EVICTIONS = 200_000
# One call of `expire` forgets at most so many records of each kind, and looks at so many caches.
SLICE_RECORDS = 500
SLICE_NODES = 16


class SharedState:
    def __init__(self, replica: str, nodes: Iterable[Node] = ()) -> None:
        self.replica = replica
        self.nodes = {node.name: node for node in nodes}
        self.prefixes = PrefixMap()
        self.responses: OrderedDict[int, StoredResponse] = OrderedDict()
        # By session, branch and node, oldest first.
        self.evictions: OrderedDict[tuple[int, int, str], Eviction] = OrderedDict()
        self.workers: dict[str, Worker] = {}
        # Also of nodes that this replica does not route to.
        self.node_states: dict[str, NodeState] = {}
        self.replicas: dict[str, Replica] = {}
        self.load = SharedLoad(self.nodes)
        self.rates = RateTable()
        self._policy = Policy()
        self._unestimated: list[str] = []
        # Called when a node is added or its state changes.
        self.on_node_change: Callable[[], None] = lambda: None
        # Whoever carries records to the other replicas sets these two.
        self.publish: Callable[[Record], None] = lambda record: None
        self.cut_off = False

    @property
    def policy(self) -> PolicyName:
        return "hash" if self._policy.hashed else "priced"

    def set_policy(self, name: PolicyName, now: float) -> None:
        """For the whole cluster."""
        self.write(Policy(version=self._policy.version + 1, hashed=name == "hash"), now)

    def add_node(self, node: Node) -> None:
        node.state = self.node_states.get(node.name, node.state)
        self.nodes[node.name] = node
        self.on_node_change()

    def remove_node(self, node: Node) -> None:
        del self.nodes[node.name]
        self.rates.forget(node.name)

    def write(self, record: Record, now: float) -> None:
        """Makes a change here at once, and has it published behind."""
        self._put(record, now)
        self.publish(record)

    def merge(self, record: Record, now: float, just_written: bool = True) -> None:
        """Takes a record from elsewhere, and restates its time by this replica's clock."""
        known = self.version_of(record)
        if record.version < known:
            return
        if isinstance(record, Branch | Prefix | StoredResponse | Eviction | Learned):
            record.used_at = now if just_written else min(now, record.used_at)
        if isinstance(record, Branch) and known:
            old = self.prefixes.branches[record.session, record.branch]
            if record.turn <= old.turn:
                record.used_at = old.used_at
        self._put(record, now)

    def version_of(self, record: Record) -> int:
        """Of the record with the same key, or 0 if there is none."""
        match record:
            case Branch():
                branch = self.prefixes.branches.get((record.session, record.branch))
                return branch.version if branch else 0
            case Prefix():
                held = self.prefixes.anchors.holders(record.hash).get(record.node)
                return held.version if held else 0
            case StoredResponse():
                return self.responses.get(record.hash, StoredResponse()).version
            case Eviction():
                key = record.session, record.branch, record.node
                return self.evictions.get(key, Eviction()).version
            case Learned():
                return self.rates.records.get((record.model, record.node), Learned()).version
            case Policy():
                return self._policy.version
            case Worker():
                return self.workers.get(record.name, Worker()).version
            case NodeState():
                return self.node_states.get(record.name, NodeState()).version
            case Replica():
                return self.replicas.get(record.id, Replica()).version

    def drop(self, record: Record) -> None:
        """Forgets the record with the same key."""
        match record:
            case Branch():
                self.prefixes.drop_branch((record.session, record.branch))
            case Prefix():
                self.prefixes.anchors.drop(record.hash, record.node)
            case StoredResponse():
                self.responses.pop(record.hash, None)
            case Eviction():
                self.evictions.pop((record.session, record.branch, record.node), None)
            case Learned() if record.node and record.node not in self.nodes:
                self.rates.forget(record.node)
            case Learned():
                self.rates.records.pop((record.model, record.node), None)
            case Policy():
                self._policy = Policy()
            case Worker():
                self.workers.pop(record.name, None)
            case NodeState():
                self._put(NodeState(name=record.name), 0.0)
                del self.node_states[record.name]
            case Replica() if record.id != self.replica:
                self.replicas.pop(record.id, None)
                self.load.forget(record.id)

    def records(self) -> Iterator[Record]:
        """Safe to read slowly, while the state changes."""
        yield from [self._policy] if self._policy.version else []
        yield from list(self.rates.records.values())
        yield from list(self.node_states.values())
        yield from list(self.replicas.values())
        yield from list(self.workers.values())
        yield from filter(None, map(self.prefixes.branches.get, self.prefixes.branches))
        yield from list(self.responses.values())
        yield from self.prefixes.anchors.records()

    def change_node(self, node: Node, now: float, **fields: float | str) -> None:
        state = NodeState()
        state.CopyFrom(node.state)
        state.name, state.version = node.name, state.version + 1
        for name, value in fields.items():
            setattr(state, name, value)
        self.write(state, now)

    def own_replica(self) -> Replica:
        """The next version of this replica's record, to change and write."""
        record = Replica()
        record.CopyFrom(self.replicas.get(self.replica, Replica(id=self.replica)))
        record.version += 1
        return record

    def expire(self, now: float) -> None:
        """A slice of the upkeep. Call it every second or so."""
        self.prefixes.expire(now, SLICE_RECORDS)
        _expire(self.responses, now - RESPONSE_SECONDS)
        _expire(self.evictions, now - KEEP_SECONDS)
        for replica in self.replicas if self.cut_off else ():
            self.load.forget(replica)  # we would never hear that its prefills have ended

        caches = self.prefixes.retention
        self._unestimated = self._unestimated or list(caches)
        for name in self._unestimated[-SLICE_NODES:]:
            if node := self.nodes.get(name):
                caches[name].estimate(node.cache_tokens, now)
            elif caches[name].empty:
                del caches[name]
        del self._unestimated[-SLICE_NODES:]

    def _put(self, record: Record, now: float) -> None:
        match record:
            case Branch():
                self.prefixes.put_branch(record, now)
            case Prefix():
                self.prefixes.anchors.put(record)
            case StoredResponse():
                self.responses[record.hash] = record
                if len(self.responses) > MAX_RESPONSES:
                    self.responses.popitem(last=False)
            case Eviction():
                self.drop(record)
                self.evictions[record.session, record.branch, record.node] = record
                if len(self.evictions) > MAX_EVICTIONS:
                    self.evictions.popitem(last=False)
            case Learned():
                self.rates.put(record)
            case Policy():
                self._policy = record
            case Worker():
                self.workers[record.name] = record
            case NodeState():
                self.node_states[record.name] = record
                if record.name in self.nodes:
                    self.nodes[record.name].state = record
                self.on_node_change()
            case Replica():
                self.replicas[record.id] = record
                if record.id != self.replica:
                    self.load.hear(record, now)


def _expire(oldest_first: OrderedDict[Any, Any], before: float) -> None:
    for _ in range(min(SLICE_RECORDS, len(oldest_first))):
        if next(iter(oldest_first.values())).used_at >= before:
            return
        oldest_first.popitem(last=False)
