"""Keeps each node's health, models, load and epoch up to date."""

import asyncio
import itertools
import logging
import random
import time
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from kvhome.engines.client import Engines
from kvhome.engines.connections import EngineError, Unreachable
from kvhome.engines.dialect import EngineMetrics
from kvhome.engines.metrics import parse_metrics
from kvhome.fleet.membership import UNCHECKED, Member, Membership
from kvhome.placement.node import Node
from kvhome.placement.state import FleetState
from kvhome.plumbing import clock
from kvhome.plumbing.tasks import fair_timeout

log = logging.getLogger(__name__)

CHECK_SECONDS = 2
# A busy engine can be slow to answer, so only a refusal takes it out at once.
ANSWER_SECONDS = 3
MISSES_ALLOWED = 2
# A failed request is followed up this soon, which is before its client tries again.
DOUBT_SECONDS = 0.1
# Models and metrics cost more to fetch.
INSPECT_EVERY_CHECKS = 3
# /health can be green on an engine that does no work. After this many failures, it has to show one.
FAILURES_BEFORE_PROBE = 3
PROBE_SECONDS = 20
# An engine that refuses the probe, for want of a key, is given another chance after this long.
UNPROVEN_SECONDS = 60

SILENT = "no answer to health checks"
STUCK = "it does not complete requests"


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]


class HealthChecks:
    def __init__(self, engines: Engines, state: FleetState, membership: Membership) -> None:
        self.engines, self.state, self.membership = engines, state, membership
        # Requests that have failed in a row, other than by their client's fault.
        self.failures: dict[Node, int] = {}
        # By URL. Setting one brings that engine's next check forward.
        self.doubts: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        # Nodes that pass before this is set were there from the start, and need no gradual fill.
        self.started = False

    def take_out(self, node: Node, fault: str) -> None:
        if node.fault in (None, UNCHECKED):
            log.warning("node %s is out: %s", node.name, fault)
        if node.fault == STUCK:  # whatever it is called now, it must pass a probe to come back
            self.failures[node] = FAILURES_BEFORE_PROBE
        node.fault = fault

    def failed(self, node: Node) -> None:
        if self.state.nodes.get(node.name) is node:
            self.failures[node] = self.failures.get(node, 0) + 1
            if doubt := self.doubts.get(node.url):
                doubt.set()

    def succeeded(self, node: Node) -> None:
        self.failures.pop(node, None)

    async def first_round(self) -> None:
        while any(node.fault == UNCHECKED for node in self.state.nodes.values()):
            await asyncio.sleep(0.005)
        self.started = True

    async def run(self) -> None:
        watches: dict[tuple[str, str], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self.membership.changed.clear()
                members = {(each.name, each.url): each for each in self.membership.members.values()}
                for key in watches.keys() - members.keys():
                    watches.pop(key).cancel()
                for key in members.keys() - watches.keys():
                    watches[key] = tasks.create_task(_EngineWatch(self, members[key]).run())
                for node in self.failures.keys() - self.state.nodes.values():
                    del self.failures[node]
                await self.membership.changed.wait()


class _EngineWatch:
    def __init__(self, health: HealthChecks, member: Member) -> None:
        self._health, self._engines, self._state = health, health.engines, health.state
        self._name, self._url = member.name, member.url
        self._doubt = health.doubts[member.url] = asyncio.Event()
        self._misses = MISSES_ALLOWED
        self._models: dict[str, dict[str, Any]] | None = None
        self._key_refused = False
        self._last = EngineMetrics()
        # By node: its epoch at the last scrape, and since when it has been out with no probe run.
        self._epochs: dict[str, int] = {}
        self._unproven_since: dict[str, float] = {}

    @property
    def _nodes(self) -> list[Node]:
        return self._health.membership.nodes.get(self._name, [])

    async def run(self) -> None:
        for count in itertools.count():
            out = any(node.fault for node in self._nodes)
            await self._check(inspect=out or count % INSPECT_EVERY_CHECKS == 0)
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS * random.uniform(0.75, 1.25)):
                    await self._doubt.wait()
                    await asyncio.sleep(DOUBT_SECONDS)
            self._doubt.clear()

    async def _check(self, inspect: bool) -> None:
        try:
            async with fair_timeout(ANSWER_SECONDS):
                await self._engines.read(f"{self._url}/health")
                if inspect:
                    await self._list_models()
        except (EngineError, TimeoutError) as error:
            self._misses += 1
            failing = any(node in self._health.failures for node in self._nodes)
            certain = isinstance(error, Unreachable) or (failing and isinstance(error, EngineError))
            if certain or self._misses > MISSES_ALLOWED:
                for node in self._nodes:
                    self._health.take_out(node, str(error) or SILENT)
            return
        self._misses = 0
        if inspect:
            with suppress(EngineError, TimeoutError):  # metrics can be switched off
                async with fair_timeout(ANSWER_SECONDS):
                    self._take_in(parse_metrics(await self._engines.read(f"{self._url}/metrics")))
        for node in self._nodes:
            node.models = self._models
            doubted = self._health.failures.get(node, 0) >= FAILURES_BEFORE_PROBE
            if (doubted or node.fault == STUCK) and not await self._works(node):
                self._health.take_out(node, STUCK)
            elif node.fault:
                self._bring_back(node)
        self._health.membership.hold_drain(self._name)

    async def _list_models(self) -> None:
        try:
            listed = await self._engines.read_json(f"{self._url}/v1/models", _Models)
        except EngineError as error:
            if error.status not in (401, 403):
                raise
            if not self._key_refused:
                log.warning("node %s will not list its models: check --engine-key", self._name)
            self._key_refused = True
        else:
            self._models = {str(model["id"]): model for model in listed.data if "id" in model}

    def _take_in(self, scrape: EngineMetrics) -> None:
        now = clock.now()
        if scrape.ranks:
            self._health.membership.split(self._name, sorted(scrape.ranks))
        for node in self._nodes:
            node.cache_tokens = scrape.cache_tokens
            if scrape.ranks:
                load = scrape.ranks[min(scrape.ranks) if node.rank is None else node.rank]
                node.ledger.observe(load.running, load.waiting, now)
            self._notice_restart(node, scrape, now)
            self._epochs[node.name] = node.state.epoch
        self._last = scrape

    def _notice_restart(self, node: Node, scrape: EngineMetrics, now: float) -> None:
        known = node.state
        if scrape.started_at and not known.started_at:
            self._state.change_node(node, now, started_at=scrape.started_at)
            return
        if scrape.started_at:
            # The kernel's boot time, and so a process's start time, wobbles by up to a second.
            restarted = scrape.started_at > known.started_at + 1
        else:
            # Unless another replica has seen the counter fall first.
            fell = scrape.prompt_tokens < self._last.prompt_tokens
            restarted = fell and self._epochs.get(node.name) == known.epoch
        if restarted:
            log.info("node %s has restarted, and holds nothing", node.name)
            node.joined_at = now
            self._state.change_node(
                node, now, started_at=scrape.started_at, epoch=known.epoch + 1, drain=0
            )

    async def _works(self, node: Node) -> bool:
        """Asks for one token."""
        probe = {"model": next(iter(self._models or ()), ""), "prompt": "Hello", "max_tokens": 1}
        try:
            async with fair_timeout(PROBE_SECONDS):
                url = f"{self._url}/v1/completions"
                await self._engines.read(url, msgspec.json.encode(probe), node=node)
        except TimeoutError:
            return False
        except EngineError as error:
            if (error.status or 500) >= 500:
                return False
            since = self._unproven_since.setdefault(node.name, time.monotonic())
            if node.fault == STUCK and time.monotonic() - since < UNPROVEN_SECONDS:
                return False
        self._unproven_since.pop(node.name, None)
        self._health.succeeded(node)
        return True

    def _bring_back(self, node: Node) -> None:
        if self._health.started:
            log.info("node %s is in", node.name)
            node.joined_at = clock.now()
        node.fault = None
