"""Asks each engine how it is, and keeps its nodes' health, models, load and epoch up to date."""

import asyncio
import itertools
import logging
import random
from collections.abc import Callable, Mapping
from contextlib import suppress

from kvhome.engines.client import Engines
from kvhome.engines.connections import EngineError
from kvhome.engines.metrics import parse_metrics
from kvhome.engines.models import About, Models, about, list_models, names_in_requests, probe
from kvhome.engines.salt_test import TEST_SECONDS
from kvhome.engines.signature import hides_connector
from kvhome.fleet.examination import Examiner
from kvhome.fleet.membership import Member, Membership
from kvhome.fleet.ranks import find_ranks, settle_numbering
from kvhome.fleet.readings import Readings
from kvhome.placement.decision import Handoff
from kvhome.placement.health import NO_ANSWER, STUCK, UNCHECKED, Fault, State
from kvhome.placement.node import Node, Role
from kvhome.placement.state import FleetState
from kvhome.plumbing import clock
from kvhome.plumbing.tasks import fair_timeout, set_within

log = logging.getLogger(__name__)

CHECK_SECONDS = 2
ANSWER_SECONDS = 3
PROBE_SECONDS = 20
# A failed request is followed up this soon, which is before its client tries again.
FOLLOW_UP_SECONDS = 0.1
# Models and metrics cost more to fetch.
INSPECT_EVERY_CHECKS = 3
UNREADABLE = "its answers to health checks cannot be read"


class HealthChecks:
    def __init__(
        self,
        engines: Engines,
        state: FleetState,
        membership: Membership,
        handoff: Handoff | None,
        new_examiner: Callable[[], Examiner],
    ) -> None:
        self.engines, self.state, self.membership = engines, state, membership
        self.handoff, self.new_examiner = handoff, new_examiner
        self.examiners: set[Examiner] = set()
        self.checked = asyncio.Event()

    async def first_round(self) -> None:
        nodes = self.state.nodes.values()
        while any(node.health.evidence == UNCHECKED for node in nodes):
            self.checked.clear()
            await self.checked.wait()
        if examinations := [each.task for each in self.examiners if each.task]:
            # Requests wait for an engine's weights by themselves, but not for its test of salts.
            seconds = TEST_SECONDS if self.state.has_tenants else ANSWER_SECONDS
            await asyncio.wait(examinations, timeout=seconds)
        for node in nodes:
            node.health.joined_at = 0.0  # so it is given its full share of the sessions at once

    async def run(self) -> None:
        """An engine that has left is stopped at once, before it could touch its old nodes."""
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:

            def follow(name: str, member: Member | None) -> None:
                if task := running.pop(name, None):
                    task.cancel()
                if member:
                    running[name] = tasks.create_task(_EngineChecks(self, member).run())
                self.checked.set()

            self.membership.on_change = follow
            for name, member in self.membership.members.items():
                follow(name, member)
            try:
                await asyncio.Future()
            finally:
                self.membership.on_change = lambda name, member: None


class _EngineChecks:
    def __init__(self, checks: HealthChecks, member: Member) -> None:
        self._checks, self._engines, self._state = checks, checks.engines, checks.state
        self._name, self._url = member.name, member.url
        self._soon = asyncio.Event()
        self._models: Models | None = None
        self._model_names: dict[str, str] = {}
        # None until it has been asked, since it last started.
        self._about: About | None = None
        self._key_refused = self._numbering_known = False
        # The ranks that its metrics showed when its ranks were last looked up.
        self._ranks_shown: list[int] = []
        self._readings = Readings(checks.state)
        # By node, its state as last logged.
        self._logged: dict[str, State] = {}
        self._examiner = checks.new_examiner()

    @property
    def _nodes(self) -> list[Node]:
        return self._checks.membership.nodes[self._name]

    async def run(self) -> None:
        self._checks.examiners.add(self._examiner)
        try:
            await self._keep_checking()
        finally:
            self._checks.examiners.remove(self._examiner)
            if self._examiner.task:
                self._examiner.task.cancel()

    async def _keep_checking(self) -> None:
        asked = False
        for count in itertools.count():
            inspect = count % INSPECT_EVERY_CHECKS == 0
            out = not all(node.health.usable for node in self._nodes)
            try:
                if inspect or asked or not all(map(_is_seen_to_work, self._nodes)):
                    await self._check(inspect or out)
            except Exception:  # whatever one engine has sent, the others must still be served
                log.exception("the check of node %s failed", self._name)
                for node in self._nodes:
                    node.health.record_check_failed(Fault.ERROR, UNREADABLE, 0, clock.now())
            self._tell()
            for node in self._nodes:
                if node.health.needs_probe(bool(node.ledger.requests), clock.now()):
                    await self._probe(node)
                    self._tell()
            if asked := await set_within(self._soon, CHECK_SECONDS * random.uniform(0.75, 1.25)):
                await asyncio.sleep(FOLLOW_UP_SECONDS)

    async def _check(self, inspect: bool) -> None:
        sent_at, slow = clock.now(), False
        try:
            try:
                async with fair_timeout(ANSWER_SECONDS):
                    await self._engines.read(f"{self._url}/health")
            except TimeoutError:
                slow = True  # if it lists its models, the process at least is alive
            if inspect or slow:
                async with fair_timeout(ANSWER_SECONDS):
                    await self._list_models()
        except (EngineError, TimeoutError) as error:
            self._about = None
            fault = error.fault if isinstance(error, EngineError) else Fault.TIMEOUT
            if fault is Fault.UNREACHABLE:
                self._examiner.note_stopped(self._nodes)
            for node in self._nodes:
                node.health.record_check_failed(
                    fault, str(error) or NO_ANSWER, sent_at, clock.now()
                )
            return
        if inspect:
            with suppress(EngineError, TimeoutError):  # metrics can be switched off
                await self._read_metrics()
            if self._about is None:
                with suppress(TimeoutError):
                    async with fair_timeout(ANSWER_SECONDS):
                        self._about = await about(self._engines, self._url, self._models or {})
        metrics = self._readings.latest
        unavailable = metrics.why_unavailable(self._checks.handoff)
        for node in self._nodes:
            self._describe(node)
            if slow:
                node.health.record_check_slow(clock.now())
            else:
                node.health.record_check_passed(unavailable, clock.now())
        self._checks.membership.hold_drain(self._name)
        if not unavailable:
            self._examiner.note_up(self._nodes, metrics)

    def _describe(self, node: Node) -> None:
        if node.has_connector:
            node.weights.shares_kv = True
        has_changed = _roots(node.models) != _roots(self._models)
        node.models, node.model_names = self._models, self._model_names
        node.weights.hides_connector = hides_connector(node, self._readings.latest)
        if has_changed:
            node.forget_unlisted_weights()
            self._state.describe_again()
        if self._about:
            node.version, node.bootstrap_port = self._about
        if self._checks.handoff == "sglang":  # whose engines say what they do
            node.role = (
                self._readings.latest.role or self._checks.membership.members[self._name].role
            )
            node.answers_alone = node.role is Role.BOTH

    async def _list_models(self) -> None:
        try:
            self._models = await list_models(self._engines, self._url)
            self._model_names = names_in_requests(self._models)
        except EngineError as error:
            if error.status not in (401, 403):
                raise
            if not self._key_refused:
                log.warning("node %s will not list its models: check --engine-key", self._name)
            self._key_refused = True

    async def _read_metrics(self) -> None:
        async with fair_timeout(ANSWER_SECONDS):
            metrics = parse_metrics(await self._engines.read(f"{self._url}/metrics"))
        if metrics.shows_restart_since(self._readings.latest):
            self._ranks_shown, self._about = [], None
        if metrics.ranks and sorted(metrics.ranks) != self._ranks_shown:
            with suppress(TimeoutError):
                async with fair_timeout(ANSWER_SECONDS):
                    ranks = await find_ranks(self._engines, self._url, metrics)
                self._checks.membership.split(self._name, ranks)
                self._ranks_shown, self._numbering_known = sorted(metrics.ranks), False
        self._readings.take_in(self._nodes, metrics, clock.now())
        if not self._numbering_known:
            for node in self._nodes:
                self._describe(node)
                node.rank_offset = self._nodes[0].rank or 0
            async with fair_timeout(ANSWER_SECONDS):
                self._numbering_known = await settle_numbering(self._engines, self._nodes)

    async def _probe(self, node: Node) -> None:
        sent_at, fault, evidence = clock.now(), None, ""
        try:
            async with fair_timeout(PROBE_SECONDS):
                await probe(self._engines, node, node.health.failed_path)
        except TimeoutError:
            fault, evidence = Fault.TIMEOUT, STUCK
        except EngineError as error:
            fault, evidence = error.fault, f"asked for one token, {error}"
        node.health.record_probe(fault, evidence, sent_at, clock.now())

    def _tell(self) -> None:
        for node in self._nodes:
            health = node.health
            health.check_soon = self._soon.set
            if self._logged.get(node.name, State.UP) is not health.state:
                self._logged[node.name] = health.state
                level = logging.INFO if health.usable else logging.WARNING
                why = f": {health.evidence}" if health.evidence else ""
                log.log(level, "node %s is %s%s", node.name, health.state, why)
        self._checks.checked.set()
        self._state.on_news()


def _is_seen_to_work(node: Node) -> bool:
    """Tokens that have just come say more than its /health would."""
    return node.health.state is State.UP and clock.now() - node.health.heard_at < CHECK_SECONDS / 2


def _roots(models: Mapping[str, Mapping[str, object]] | None) -> dict[str, object]:
    """What tells one model from another. vLLM's entries also have the time of the listing."""
    return {name: (each.get("root"), each.get("parent")) for name, each in (models or {}).items()}
