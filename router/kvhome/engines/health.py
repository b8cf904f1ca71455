"""Keeps each node's health, model list and epoch up to date."""

import asyncio
import itertools
import logging
import random
import re
import time
from contextlib import suppress
from typing import Any

import msgspec

from kvhome.engines.client import EngineError, Engines, Unreachable
from kvhome.placement.node import Node
from kvhome.placement.state import SharedState

log = logging.getLogger(__name__)

CHECK_SECONDS = 2
# A busy engine can be slow to answer, so only a refusal takes it out at once.
ANSWER_SECONDS = 5
MISSES_ALLOWED = 2
# Models and metrics cost more to fetch and seldom change.
INSPECT_EVERY_CHECKS = 3
START_TIME = re.compile(rb"^process_start_time_seconds ([\d.e+]+)$", re.MULTILINE)


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]


def take_out(node: Node, fault: str) -> None:
    if node.fault is None:
        log.warning("node %s is out: %s", node.name, fault)
    node.fault = fault


class HealthChecks:
    def __init__(self, engines: Engines, state: SharedState) -> None:
        self._engines, self._state = engines, state
        self._misses: dict[Node, int] = {}
        self._unlisted: set[Node] = set()

    async def check_all(self) -> None:
        await asyncio.gather(*(self.check(node, True) for node in self._state.nodes.values()))

    async def run(self) -> None:
        await asyncio.gather(*map(self._watch, self._state.nodes.values()))

    async def _watch(self, node: Node) -> None:
        for count in itertools.count():
            await asyncio.sleep(CHECK_SECONDS * random.uniform(0.75, 1.25))
            await self.check(node, count % INSPECT_EVERY_CHECKS == 0)

    async def check(self, node: Node, inspect: bool) -> None:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._engines.read(f"{node.url}/health")
                if inspect or node.fault:
                    await self._list_models(node)
                    await self._notice_restart(node)
        except (EngineError, TimeoutError) as error:
            self._misses[node] = self._misses.get(node, MISSES_ALLOWED) + 1
            if isinstance(error, Unreachable) or self._misses[node] > MISSES_ALLOWED:
                take_out(node, str(error) or "no answer to health checks")
        else:
            if node.fault:
                log.info("node %s is back", node.name)
            self._misses[node], node.fault = 0, None

    async def _list_models(self, node: Node) -> None:
        try:
            listed = await self._engines.read_json(f"{node.url}/v1/models", _Models)
        except EngineError as error:
            if error.status not in (401, 403):
                raise
            if node not in self._unlisted:
                log.warning("node %s will not list its models: check --engine-key", node.name)
            self._unlisted.add(node)
        else:
            node.models = {str(model["id"]): model for model in listed.data if "id" in model}

    async def _notice_restart(self, node: Node) -> None:
        with suppress(EngineError):  # metrics can be switched off
            found = START_TIME.search(await self._engines.read(f"{node.url}/metrics"))
            started_at, known = float(found[1]) if found else 0.0, node.state
            # The kernel's boot time, and so a process's start time, wobbles by up to a second.
            if not known.started_at and started_at:
                self._state.change_node(node, time.time(), started_at=started_at)
            elif started_at > known.started_at + 1:
                log.info("node %s has restarted, and holds nothing", node.name)
                self._state.change_node(
                    node, time.time(), started_at=started_at, epoch=known.epoch + 1, drain=0
                )
