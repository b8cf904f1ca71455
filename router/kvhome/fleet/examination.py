"""What is tried on an engine once it is up, and again after it may have restarted."""

import asyncio
import logging
import math
from collections.abc import Callable, Collection, Sequence

from kvhome.engines.client import Engines
from kvhome.engines.dialect import EngineMetrics
from kvhome.engines.salt_test import try_salts
from kvhome.fleet.weights import WeightsChecks
from kvhome.placement.isolation import ALL_TENANTS, SHARING_ADVICE, Isolation
from kvhome.placement.node import Node
from kvhome.placement.state import FleetState
from kvhome.plumbing import clock

log = logging.getLogger(__name__)

# A test of salts that errors have disturbed is repeated after this long, and then twice as long.
RETEST_SECONDS = 5.0
# The pause is also at least this many times the test's own length, which spares a slow engine.
REST_MULTIPLE = 10


class Examiner:
    """Of one engine. The nodes that its methods take are that engine's ranks."""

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
        self._examined_at = self._rests_until = 0.0
        self._retest_at, self._retest_seconds = math.inf, RETEST_SECONDS
        self.task: asyncio.Task[None] | None = None

    def note_up(self, nodes: Sequence[Node], metrics: EngineMetrics) -> None:
        """An examination runs beside the checks, since its prompts wait in the engine's queue."""
        node = nodes[0]
        self._assign(nodes)
        if self.task and not self.task.done():
            return
        if self._examined_at <= node.health.died_at:
            self.note_stopped(nodes)
        may_have_changed = self._examined_at <= self._weights.changed_at(node)
        test_is_due = node.isolation is Isolation.UNTESTED or clock.now() > self._retest_at
        if may_have_changed or (test_is_due and self._needs_test(node)):
            self._examined_at = clock.now()
            self.task = asyncio.create_task(self._examine(nodes, metrics))

    def note_stopped(self, nodes: Sequence[Node]) -> None:
        """Its cache is empty now, and another kind of engine may take its place."""
        if nodes[0].isolation is Isolation.UNTESTED:
            return
        for node in nodes:
            if node.awaits_restart:
                self._state.change_node(node, clock.now(), tenant="")
        self._set_isolation(nodes, Isolation.UNTESTED)

    async def _examine(self, nodes: Sequence[Node], metrics: EngineMetrics) -> None:
        """Adapters are measured when they are first asked for."""
        node = nodes[0]
        self._weights.forget_outdated(node)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._weights.examine(node, next(iter(node.models or ()), "")))
            if not self._needs_test(node):
                return
            # An engine that closes an idle connection may have restarted, and that happens often.
            if node.isolation is Isolation.UNTESTED or clock.now() >= self._rests_until:
                await self._test_salts(nodes, metrics)
            else:
                self._retest_at = min(self._retest_at, self._rests_until)

    async def _test_salts(self, nodes: Sequence[Node], metrics: EngineMetrics) -> None:
        started_at = clock.now()
        found, was_disturbed = await try_salts(self._engines, nodes[0], metrics)
        rest_seconds = REST_MULTIPLE * (clock.now() - started_at)
        self._rests_until = clock.now() + rest_seconds
        if was_disturbed:
            self._retest_at = clock.now() + max(self._retest_seconds, rest_seconds)
            self._retest_seconds *= 2
        else:
            self._retest_at, self._retest_seconds = math.inf, RETEST_SECONDS
        if found.is_conclusive or not nodes[0].isolation.is_conclusive:
            self._set_isolation(nodes, found)

    def _assign(self, nodes: Sequence[Node]) -> None:
        """An engine that cannot be shared goes to one tenant, whom every replica chooses alike.

        The choice is recorded, so that no change of settings hands its cache to another.
        """
        for node in nodes:
            if node.state.tenant or not (node.isolation.bars_sharing and self._needs_test(node)):
                continue
            if tenant := node.given_tenants or self._first_tenant(node.models or ()):
                self._state.change_node(node, clock.now(), tenant=tenant)

    def _needs_test(self, node: Node) -> bool:
        return self._state.has_tenants and node.given_tenants != ALL_TENANTS

    def _set_isolation(self, nodes: Sequence[Node], isolation: Isolation) -> None:
        is_news = isolation is not nodes[0].isolation and not nodes[0].given_tenants
        if isolation.bars_sharing and is_news:
            said = "tenants do not share node %s: %s. %s"
            log.warning(said, nodes[0].name, isolation, SHARING_ADVICE)
        for node in nodes:
            node.isolation = isolation
        self._assign(nodes)
        self._state.describe_again()
        self._state.on_news()
