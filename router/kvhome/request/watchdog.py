"""Time limits on open requests. One sweep serves them all, so an event costs no timer."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from kvhome.engines.connections import EngineError
from kvhome.fleet.checks import SILENT, STUCK, HealthChecks
from kvhome.placement.node import Node

SWEEP_SECONDS = 0.5
# Slower than any engine in use, so that a long prefill is not taken for a hang.
SLOWEST_PREFILL_TOKENS_PER_SECOND = 200
SLOWEST_OUTPUT_TOKENS_PER_SECOND = 2
# And the wait may be this many times what was expected.
SLACK = 10
# Once a node is out as hung, its requests get this much longer, in case it was a pause.
HUNG_SECONDS = 5
# One whose reply has begun can only be cut, so it waits out a longer pause.
HUNG_STREAM_SECONDS = 45
# For a reply that is not streamed, since nothing shows until it is whole.
MAX_OUTPUT_SECONDS = 3600


class TimedOut(EngineError):
    pass


class Progress(Protocol):
    """A reply, whether we relay it or a gateway shows it to us."""

    chunks_received: int

    @property
    def paused(self) -> bool:
        """Its reader is not keeping up."""

    def fail(self, error: EngineError) -> None: ...


R = TypeVar("R", bound=Progress)


@dataclass(slots=True, eq=False)
class Watch(Generic[R]):
    node: Node
    reply: R
    prompt_tokens: float
    expected_seconds: float
    # What has to be generated before anything is sent. None if there is no limit to it.
    unsent_tokens: float | None
    has_output: bool = False

    task: asyncio.Task[object] | None = field(default_factory=asyncio.current_task)
    started_at: float = field(default_factory=time.monotonic)
    heard_at: float = 0.0
    chunks_seen: int = 0


class Watchdog:
    def __init__(
        self, health: HealthChecks, first_token_seconds: float, idle_seconds: float
    ) -> None:
        self._health = health
        self._first_token_seconds, self._idle_seconds = first_token_seconds, idle_seconds
        # In order of arrival, each with whether its node was healthy then.
        self._open: dict[Watch[Any], bool] = {}
        # When each node with open requests last sent output, for any of them.
        self._heard_at: dict[Node, float] = {}
        self._hung_at: dict[Node, float] = {}
        self.longest_wait_seconds = 0.0

    @contextmanager
    def watching(self, watch: Watch[R]) -> Iterator[Watch[R]]:
        self._open[watch] = watch.node.fault is None
        try:
            yield watch
        finally:
            del self._open[watch]
            if watch.has_output and watch.reply.chunks_received > watch.chunks_seen:
                self._heard_at[watch.node] = time.monotonic()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._sweep(time.monotonic())

    def _sweep(self, now: float) -> None:
        silent = []
        for watch in self._open:
            if watch.reply.chunks_received > watch.chunks_seen:
                watch.chunks_seen, watch.heard_at = watch.reply.chunks_received, now
                if watch.has_output:
                    self._heard_at[watch.node] = now
                    continue
            silent.append(watch)

        # No request is late while one ahead of it on its node may still be in prefill.
        prefilled_by: dict[Node, float] = {}
        self.longest_wait_seconds = 0.0
        for watch in silent:
            deadline = watch.heard_at + self._idle_seconds if watch.heard_at else 0.0
            if not watch.has_output:
                self.longest_wait_seconds = max(self.longest_wait_seconds, now - watch.started_at)
                ahead = max(prefilled_by.get(watch.node, 0.0), self._prefill_deadline(watch))
                prefilled_by[watch.node] = ahead
                deadline = max(deadline, ahead + _output_seconds(watch))
            if now > deadline or self._is_stranded(watch, now):
                self._give_up(watch, now)
        nodes = {watch.node for watch in self._open}
        self._heard_at = {node: at for node, at in self._heard_at.items() if node in nodes}
        self._hung_at = {n: at for n, at in self._hung_at.items() if n in nodes and n.fault}

    def _prefill_deadline(self, watch: Watch[Any]) -> float:
        slowest = watch.prompt_tokens / SLOWEST_PREFILL_TOKENS_PER_SECOND
        allowed = self._first_token_seconds + max(slowest, SLACK * watch.expected_seconds)
        return watch.started_at + allowed

    def _is_stranded(self, watch: Watch[Any], now: float) -> bool:
        """Its node has been found hung since it was sent, and has stayed so."""
        node = watch.node
        if not (self._open[watch] and node.fault in (SILENT, STUCK)):
            return False
        since = max(self._hung_at.setdefault(node, now), self._heard_at.get(node, 0.0))
        # A probe also goes unanswered behind a long prefill, so that alone is less certain.
        overdue = now - watch.started_at > SLACK * watch.expected_seconds and not watch.heard_at
        grace_seconds = HUNG_STREAM_SECONDS if watch.heard_at else HUNG_SECONDS
        return now - since > grace_seconds and (node.fault == SILENT or overdue)

    def _is_mute(self, watch: Watch[Any]) -> bool:
        """Nothing has come from its node since it was sent or last heard from."""
        return self._heard_at.get(watch.node, 0.0) <= max(watch.started_at, watch.heard_at)

    def _give_up(self, watch: Watch[Any], now: float) -> None:
        if watch.reply.paused and watch.task:  # it is the client that has stopped reading
            watch.task.cancel()
            return
        seconds = now - (watch.heard_at if watch.has_output else watch.started_at)
        what = "no more output" if watch.has_output else "no first token"
        watch.reply.fail(TimedOut(f"{what} in {seconds:.0f} s"))
        if self._is_mute(watch) and watch.node.fault is None:
            self._health.take_out(watch.node, STUCK)


def _output_seconds(watch: Watch[Any]) -> float:
    if watch.unsent_tokens is None:
        return MAX_OUTPUT_SECONDS
    return min(MAX_OUTPUT_SECONDS, watch.unsent_tokens / SLOWEST_OUTPUT_TOKENS_PER_SECOND)
