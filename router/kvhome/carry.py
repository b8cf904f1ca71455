"""Moves the sessions of a draining node ahead of their next turn."""

import asyncio
import logging
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from kvhome.engines.client import EngineError
from kvhome.placement.node import Node
from kvhome.placement.prefix_map import BranchKey
from kvhome.placement.rehoming import best_home, new_homes, rehome
from kvhome.placement.state import SharedState
from kvhome.pools import Pool
from kvhome.prompt.call import Call
from kvhome.v1.state_pb2 import Branch, DrainReport

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
# A warm-up that misses the pool computes the whole prompt.
LOAD_SECONDS = 120


class Kept(NamedTuple):
    # Without the client's headers, and so without its credentials.
    call: Call
    size: int
    node: str


@dataclass
class _Drain:
    id: int
    deadline: float
    tried: set[BranchKey] = field(default_factory=set)
    loading: int = 0
    carried: int = 0


class Carrier:
    """Only the replica that served a branch's last turn carries it, so no leader is needed."""

    def __init__(self, state: SharedState, pool: Pool | None, budget_bytes: int) -> None:
        self._state, self._pool = state, pool
        # Oldest first. Their bodies add up to the budget less `_free_bytes`.
        self._kept: OrderedDict[BranchKey, Kept] = OrderedDict()
        self._free_bytes = budget_bytes
        self._drains: dict[Node, _Drain] = {}
        # One load at a time for each new home, since a burst makes its tail latency worse.
        self._receiving: set[Node] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._wake = asyncio.Event()

    def keep(self, key: BranchKey, call: Call, size: int, node: Node) -> None:
        """Remembers, in memory only, a request that an engine has accepted."""
        if self._pool is None:
            return
        if old := self._kept.pop(key, None):
            self._free_bytes += len(old.call.body)
        self._kept[key] = Kept(Call(call.api, call.body), size, node.name)
        self._free_bytes -= len(call.body)
        while self._free_bytes < 0:
            self._free_bytes += len(self._kept.popitem(last=False)[1].call.body)

    def hint(self, node: Node, call: Call) -> None:
        """Asks the pool for a turn that is moving now. The turn does not wait."""

        async def ask(pool: Pool) -> None:
            try:
                async with asyncio.timeout(LOAD_SECONDS):
                    await pool.hint(node, call)
            except (EngineError, TimeoutError) as error:
                log.warning("pool load on %s failed: %s", node.name, str(error) or "timed out")

        if self._pool is not None:
            self._own(asyncio.create_task(ask(self._pool)))

    async def run(self) -> None:
        tick = asyncio.get_running_loop().call_later
        try:
            while True:
                self._report(self._step(time.time()))
                timer = tick(TICK_SECONDS, self._wake.set)
                await self._wake.wait()
                self._wake.clear()
                timer.cancel()
        finally:
            for task in self._tasks:
                task.cancel()

    def _step(self, now: float) -> dict[str, DrainReport]:
        drains = {
            node: self._drain(node, now) for node in self._state.nodes.values() if node.draining
        }
        self._drains = drains
        # A node that this replica does not route to has nothing to wait for from it.
        reports = {
            name: DrainReport(drain=state.drain, closed=True)
            for name, state in self._state.node_states.items()
            if state.drain
        }
        for node, drain in drains.items():
            waiting = self._waiting(node, drain) if now < drain.deadline else []
            pending = len(waiting) + drain.loading if now < drain.deadline else 0
            for key, branch in waiting:
                if homes := [n for n in new_homes(self._state, branch) if n not in self._receiving]:
                    self._start(drain, key, best_home(self._state, homes))
            if now >= drain.deadline or not (pending or self._others_pending(node)):
                node.closed_for = drain.id
            reports[node.name] = DrainReport(
                drain=drain.id,
                in_flight=node.ledger.in_flight,
                pending=pending,
                carried=drain.carried,
                closed=node.closed,
            )
        return reports

    def _drain(self, node: Node, now: float) -> _Drain:
        drain = self._drains.get(node)
        if drain is None or drain.id != node.state.drain:
            return _Drain(node.state.drain, now + node.state.drain_seconds)
        return drain

    def _waiting(self, node: Node, drain: _Drain) -> list[tuple[BranchKey, Branch]]:
        """Our branches on the node that have somewhere to go, the most recently active first."""
        state = self._state
        keys = [key for key, kept in self._kept.items() if kept.node == node.name]
        return [
            (key, branch)
            for key in reversed(keys)
            if key not in drain.tried
            and (branch := state.prefixes.branches.get(key))
            and branch.replica == state.replica
            and branch.copies
            and branch.copies[0].node == node.name
            and new_homes(state, branch)
        ]

    def _others_pending(self, node: Node) -> bool:
        reports = [
            replica.drains.get(node.name, DrainReport())
            for replica in self._state.replicas.values()
            if replica.id != self._state.replica and not self._state.cut_off
        ]
        return any(report.drain != node.state.drain or report.pending for report in reports)

    def _start(self, drain: _Drain, key: BranchKey, home: Node) -> None:
        async def carry(pool: Pool, kept: Kept) -> None:
            try:
                async with asyncio.timeout(LOAD_SECONDS):
                    share = await pool.load(home, kept.call)
                if share:
                    rehome(self._state, key, home, int(kept.size * share), time.time())
                    drain.carried += 1
            except (EngineError, TimeoutError) as error:
                log.warning("pool load on %s failed: %s", home.name, str(error) or "timed out")
            finally:
                drain.loading -= 1
                self._receiving.discard(home)
                self._wake.set()

        assert self._pool is not None  # nothing is kept without one
        drain.tried.add(key)
        drain.loading += 1
        self._receiving.add(home)
        self._own(asyncio.create_task(carry(self._pool, self._kept[key])))

    def _report(self, reports: dict[str, DrainReport]) -> None:
        own = self._state.own_replica()
        if dict(own.drains) != reports:
            own.ClearField("drains")
            for name, report in reports.items():
                own.drains[name].CopyFrom(report)
            self._state.write(own, time.time())

    def _own(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
