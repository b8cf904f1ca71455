"""What is tried on an engine once it is up, and again after it has restarted."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence

from kvhome.engines.client import Engines
from kvhome.engines.dialect import EngineMetrics
from kvhome.engines.salt_test import try_salts
from kvhome.fleet.weights import WeightsChecks
from kvhome.placement.isolation import SHARING_ADVICE, Isolation
from kvhome.placement.node import Node
from kvhome.placement.state import FleetState
from kvhome.plumbing import clock

log = logging.getLogger(__name__)

# A test of salts that could not tell is repeated this often, since the engine may have been busy.
RETEST_SECONDS = 600


class Examiner:
    def __init__(
        self,
        engines: Engines,
        state: FleetState,
        weights: WeightsChecks,
        first_tenant: Callable[[Collection[str]], str],
    ) -> None:
        """`first_tenant` names the first tenant that may use one of these models, if any may."""
        self._engines, self._state = engines, state
        self._weights, self._first_tenant = weights, first_tenant

    def is_due(self, node: Node, examined_at: float) -> bool:
        if examined_at <= max(node.health.died_at, self._engines.hung_up_at(node)):
            return True
        if not self._needs_test(node):
            return False
        if node.isolation is Isolation.UNKNOWN:
            return clock.now() - examined_at > RETEST_SECONDS
        return node.isolation is Isolation.UNTESTED

    def forget(self, nodes: Sequence[Node]) -> None:
        """For an engine that has been down, and so may be another engine now."""
        self._set_isolation(nodes, Isolation.UNTESTED)

    async def examine(self, nodes: Sequence[Node], metrics: EngineMetrics) -> None:
        """The nodes are the ranks of one engine. Its adapters are measured when first asked for."""
        node = nodes[0]
        async with asyncio.TaskGroup() as group:
            group.create_task(self._weights.scope(node, next(iter(node.models or ()), "")))
            if self._needs_test(node):
                isolation = await try_salts(self._engines, node, metrics.block_tokens)
                self._set_isolation(nodes, isolation)

    def assign(self, nodes: Sequence[Node]) -> None:
        """An engine that cannot be shared goes to one tenant, whom every replica chooses alike.

        The choice is recorded, so that no change to the tenants hands its cache to another.
        """
        for node in nodes:
            if node.state.tenant or not (node.isolation.bars_sharing and self._needs_test(node)):
                continue
            if tenant := self._first_tenant(node.models or ()):
                self._state.change_node(node, clock.now(), tenant=tenant)

    def _needs_test(self, node: Node) -> bool:
        return self._state.has_tenants and not node.given_tenants

    def _set_isolation(self, nodes: Sequence[Node], isolation: Isolation) -> None:
        if isolation.bars_sharing and isolation is not nodes[0].isolation:
            said = "tenants do not share node %s: %s. %s"
            log.warning(said, nodes[0].name, isolation, SHARING_ADVICE)
        for node in nodes:
            node.isolation = isolation
        self.assign(nodes)
        self._state.describe_again()
        self._state.on_news()
