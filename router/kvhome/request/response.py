"""An engine's reply on its way to the client, and what it shows of its attempt."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Protocol, Self

from kvhome.engines.connections import ConnectionLost, EngineError
from kvhome.engines.reading import ReplyReader, fault_of
from kvhome.errors import Refusal
from kvhome.placement.health import Fault
from kvhome.plumbing import clock
from kvhome.scheduling.request import Attempt
from kvhome.scheduling.scheduler import Scheduler

# SGLang starts a stream, and only then says that its queue is full. So a stream's opening events
# are held back until its first output, within these limits, to leave the request free to go again.
HOLD_SECONDS, MAX_HELD_BYTES = 1.0, 2**20
MAX_ERROR_BYTES = 1000

# Writes a chunk to the client at once, or returns False if it would have to wait.
Shortcut = Callable[[bytes], bool]


class Upstream(Protocol):
    """A reply from the router's own connection to the engine, or by way of a gateway."""

    status: int
    headers: dict[str, str]
    shortcut: Shortcut | None

    async def read(self) -> bytes:
        """What has arrived, or nothing at the end."""


class ResponseStream:
    def __init__(
        self,
        attempt: Attempt,
        upstream: Upstream,
        scheduler: Scheduler,
        on_output: Callable[[Attempt, bool], None],
    ) -> None:
        self.attempt, self.status, self.headers = attempt, upstream.status, upstream.headers
        self.streamed = self.headers.get("content-type", "").startswith("text/event-stream")
        self._upstream, self._scheduler, self._on_output = upstream, scheduler, on_output
        self._reader = ReplyReader(self.streamed) if attempt.decision and self._is_ok else None
        self._may_store = bool(attempt.request.parsed and attempt.request.parsed.stored)
        self._held, self._ended = b"", False

    async def begin(self) -> None:
        """Reads ahead until it is known whether the node has taken the request."""
        self._held = await self._read()
        if self._is_undecided:
            with suppress(TimeoutError):
                async with asyncio.timeout(HOLD_SECONDS):
                    while self._is_undecided and len(self._held) < MAX_HELD_BYTES:
                        self._held += await self._read()

    async def chunks(self, shortcut: Shortcut | None = None) -> AsyncIterator[bytes]:
        """The engine's bytes as they arrive, less those that went by the shortcut.

        Raises `EngineError` if they are not the whole answer.
        """
        attempt, chunk, self._held = self.attempt, self._held, b""
        while chunk or (not self._ended and (chunk := await self._read())):
            if shortcut and attempt.has_output and self.streamed and self._reader:
                self._upstream.shortcut, shortcut = _noting(shortcut, self._reader, attempt), None
            attempt.awaiting_client = True
            yield chunk
            attempt.awaiting_client, chunk = False, b""

    async def as_refusal(self) -> Refusal:
        """The engine's error, for an edge that cannot pass it on as it is."""
        said = self._held or await self._read()
        return Refusal(self.status, said[:MAX_ERROR_BYTES].decode(errors="replace"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A client may hang up as soon as it has the last event, before the reply's end is read."""
        if not self._ended and self.streamed:
            self._end(cut=True)

    @property
    def _is_ok(self) -> bool:
        return self.status < 300

    @property
    def _is_undecided(self) -> bool:
        return not (self.attempt.has_output or self.attempt.fault or self._ended)

    async def _read(self) -> bytes:
        try:
            chunk = await self._upstream.read()
        except EngineError:
            if self.streamed and self._end(cut=True):
                return b""
            raise
        self.attempt.chunks += 1
        if self._reader:
            self._reader.feed(chunk)
        if self._is_undecided:
            self._judge_start(chunk)
        if not chunk and not self._end(cut=False):
            raise ConnectionLost("the stream ended before the answer did")
        return chunk

    def _judge_start(self, chunk: bytes) -> None:
        reader = self._reader
        if not self._is_ok:
            self._fail(fault_of(self.status, chunk), f"it answered {self.status}")
        elif reader is None or not self.streamed:
            self._on_output(self.attempt, False)
        elif reader.has_output:
            self._on_output(self.attempt, True)
        elif reader.fault:
            self._fail(reader.fault, "its stream began with an error")
        self._note_stored_response()

    def _end(self, cut: bool) -> bool:
        """Whether the answer is whole. If `cut`, one finished choice may have had others."""
        attempt, reader, self._ended = self.attempt, self._reader, True
        if reader is None:
            attempt.whole = not cut
            return attempt.whole
        reader.finish()
        self._note_stored_response()
        attempt.usage = reader.usage
        attempt.whole = not self.streamed or reader.ended or (reader.finished and not cut)
        if reader.fault:
            self._fail(reader.fault, "its answer ended with an error")
        elif attempt.whole and not attempt.has_output:
            self._on_output(attempt, False)
        return attempt.whole

    def _fail(self, fault: Fault, evidence: str) -> None:
        self._scheduler.record_fault(self.attempt, fault, evidence, clock.now())

    def _note_stored_response(self) -> None:
        if self._may_store and self._reader and self._reader.response_id and not self._reader.fault:
            response = self.attempt.request.tenant.key.hash("response", self._reader.response_id)
            self.attempt.reservation.stored_as(response, clock.now())
            self._may_store = False


def _noting(shortcut: Shortcut, reader: ReplyReader, attempt: Attempt) -> Shortcut:
    keep = reader.keep

    def pass_on(chunk: bytes) -> bool:
        if sent := shortcut(chunk):
            keep(chunk)
            attempt.chunks += 1
        return sent

    return pass_on
