"""A split turn: one node computes the prompt, and the node that answers takes the KV from it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from kvhome.engines import handoff
from kvhome.engines.client import MAX_READ_BYTES, EngineError, passed_headers
from kvhome.errors import Refusal
from kvhome.placement.health import Fault
from kvhome.placement.node import Node
from kvhome.plumbing import clock
from kvhome.plumbing.tasks import in_background
from kvhome.pools import Pool
from kvhome.prompt.api import Api, Call
from kvhome.prompt.edits import with_fields
from kvhome.request.response import NodeFailed
from kvhome.scheduling.request import Attempt

if TYPE_CHECKING:
    from kvhome.request.router import Router

# A pool is written behind the request. One that cannot be asked whether that is done is given this
# share of the time that the prefill took, and none is given more than so many seconds.
WRITE_SHARE, MAX_WRITE_SECONDS = 0.2, 2.0
# SGLang's two legs end at about the same time, and fail together if the request is at fault.
OTHER_LEG_SECONDS = 1.0
RELEASE_SECONDS = 5


class Legs:
    def __init__(self, router: "Router", pool: Pool | None) -> None:
        """`pool` is given if it can tell when a prefix has arrived."""
        self._router, self._scheduler, self._pool = router, router.scheduler, pool
        self._releases: set[asyncio.Task[None]] = set()
        # SGLang's first legs, by the attempt that each runs beside.
        self._beside_legs: dict[Attempt, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def prefilled(self, attempt: Attempt) -> AsyncIterator[bytes]:
        """Runs the first leg, if the turn is split. Gives the body for the attempt's own node."""
        scheduler, request = self._scheduler, attempt.request
        fields: dict[str, object] = {}
        unlike = self._with_other_weights(attempt)
        while leg := scheduler.split(attempt, clock.now(), unlike):
            if scheduler.placer.handoff == "sglang":
                ranks = sum(node.url == leg.node.url for node in scheduler.state.nodes.values())
                fields = handoff.sglang_fields(leg.node, ranks)
                async with self._beside(leg, attempt, fields):
                    yield with_fields(request.body, fields)
                return
            with suppress(NodeFailed):
                fields = await self._ahead(leg, attempt)
                break
        try:
            yield with_fields(request.body, fields) if fields else request.body
        finally:
            # An engine that has taken the hand-off has the blocks freed, however it ends.
            turned_away = attempt.fault in (Fault.BUSY, Fault.DENIED, Fault.INVALID)
            if fields and leg and (turned_away or not attempt.sent):
                self._release(leg, fields)

    def _with_other_weights(self, attempt: Attempt) -> list[Node]:
        """As far as is known. `_run` makes sure of the node that is chosen."""
        model, nodes = attempt.request.model or "", self._scheduler.state.nodes.values()
        return [node for node in nodes if node.has_other_weights_than(attempt.node, model)]

    async def counted(self, attempt: Attempt) -> None:
        """Waits a moment for a first leg that still runs, since its counts limit the other's."""
        if (running := self._beside_legs.get(attempt)) and not running.done():
            await asyncio.wait([running], timeout=OTHER_LEG_SECONDS)

    async def _ahead(self, leg: Attempt, attempt: Attempt) -> dict[str, object]:
        """vLLM computes one token first. Returns what to add to the second request."""
        router, request, api = self._router, leg.request, Api(leg.request.path)
        by_nixl = self._scheduler.placer.handoff == "nixl"
        build = partial(handoff.prefill_body, api, request.body, by_nixl)
        with router.running(leg):
            reply = await self._run(
                leg, await router.parser.run(build, request.body, request.tenant.key)
            )
            fields = handoff.nixl_fields(reply) if by_nixl else {}
            # Its blocks are held for 30 s, and the reply may have lain unread for all of that.
            if by_nixl and self._scheduler.deadlines.has_stalled(leg.started_at, clock.now()):
                raise EngineError("its hand-off may have expired", fault=Fault.PREFILL)
            self._scheduler.record_output(leg, True, clock.now())
        if not by_nixl:
            await self._until_written(leg, attempt)
        return fields

    async def _until_written(self, leg: Attempt, attempt: Attempt) -> None:
        """If it never is, the decode node computes the prompt."""
        call = Call(Api(leg.request.path), leg.request.body)
        with suppress(TimeoutError, EngineError):
            async with asyncio.timeout(MAX_WRITE_SECONDS):
                if self._pool:
                    await self._pool.load(attempt.node, call)
                else:
                    await asyncio.sleep(WRITE_SHARE * (leg.ended_at - leg.started_at))

    @asynccontextmanager
    async def _beside(
        self, leg: Attempt, attempt: Attempt, fields: dict[str, object]
    ) -> AsyncIterator[None]:
        """SGLang's legs go at once, and each would wait minutes for one that has failed."""
        scheduler = self._scheduler

        async def run() -> None:
            with suppress(Refusal):
                with self._router.running(leg):
                    await self._run(leg, with_fields(leg.request.body, fields))
                    scheduler.record_output(leg, True, clock.now())
                return
            if leg.fault in (Fault.INVALID, Fault.TOO_LONG):  # the other's answer will say why
                await asyncio.sleep(OTHER_LEG_SECONDS)
            if not (attempt.has_output or attempt.fault):
                # The client is told this, so the node's name is left to the logs.
                evidence = f"its prefill node failed: {leg.evidence}"
                scheduler.record_fault(attempt, Fault.PREFILL, evidence, clock.now())
                scheduler.deadlines.watched[attempt]()

        async with in_background(run()) as running:
            self._beside_legs[attempt] = running
            try:
                yield
                if attempt.whole:
                    await self.counted(attempt)
            finally:
                del self._beside_legs[attempt]
                # A busy node answers only after its next batch, but it has computed the prompt.
                if attempt.has_output and not running.done():
                    scheduler.record_output(leg, False, clock.now())
                    attempt.reservation.hand_over(leg.node, clock.now())

    async def _run(self, leg: Attempt, body: bytes) -> bytes:
        """Reads the first leg's reply to its end."""
        router, whole = self._router, b""
        fields = await router.fields_for(leg.request, leg.node)
        if fields.cache_salt != leg.request.node_fields.cache_salt:
            raise EngineError("its weights are not the decode node's", fault=Fault.PREFILL)
        with await router.send(leg, body) as reply, router.reading(leg, reply) as stream:
            async for chunk in stream.chunks():
                whole += chunk
                if len(whole) > MAX_READ_BYTES:
                    raise EngineError("it answered one token at too great a length")
        if leg.fault:
            raise NodeFailed(leg, leg.fault)
        return whole

    def _release(self, leg: Attempt, fields: dict[str, object]) -> None:
        """No engine has taken the hand-off, so the blocks would stay held until it expired."""
        failed = {each.node for each in leg.request.attempts if each.fault}
        nodes = sorted(self._scheduler.state.nodes.values(), key=failed.__contains__)
        others = (n for n in nodes if n.url != leg.node.url and n.serves(leg.request.model))
        headers, body = passed_headers(leg.request.headers), handoff.nixl_release(fields)

        async def release(url: str) -> None:
            with suppress(EngineError, TimeoutError):
                async with asyncio.timeout(RELEASE_SECONDS):
                    with await self._router.engines.send("POST", url, headers, body):
                        pass

        if other := next((node for node in others if node.health.usable), None):
            task = asyncio.create_task(release(other.url + Api.COMPLETIONS.path))
            self._releases.add(task)
            task.add_done_callback(self._releases.discard)
