"""An engine's reply on its way to the client, and what it shows of its attempt."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Protocol, Self

from kvhome.engines.connections import ConnectionLost, EngineError
from kvhome.engines.reading import TRIM_EVERY_CHUNKS, ReplyReader, fault_of
from kvhome.engines.reply_edits import CACHED_COUNT
from kvhome.engines.tenant_errors import ENGINE_FAILED, shown_headers
from kvhome.errors import EngineRefusal, Refusal
from kvhome.placement.health import Fault
from kvhome.plumbing import clock
from kvhome.request.reply_editors import Editor, editor_for
from kvhome.scheduling.request import Attempt
from kvhome.scheduling.scheduler import Scheduler

# SGLang starts a stream, and only then says that its queue is full. So a stream's opening events
# are held back until its first output, within these limits, to leave the request free to go again.
HOLD_SECONDS, MAX_HELD_BYTES = 1.0, 2**20
MAX_ERROR_BYTES = 1000

# Writes a chunk to the client at once, or returns False if it would have to wait.
Shortcut = Callable[[bytes], bool]

STATUS_OF_FAULT = {Fault.UNREACHABLE: 503, Fault.BUSY: 503, Fault.TIMEOUT: 504}
STATUS_OF_FAULT |= {Fault.INVALID: 400, Fault.TOO_LONG: 400}


class NodeFailed(Refusal):
    """An attempt has ended with no reply to pass on, or with half of one."""

    def __init__(self, attempt: Attempt, fault: Fault) -> None:
        self._cause = f"Node {attempt.node.name} failed: {attempt.evidence}."
        shown = ENGINE_FAILED if attempt.request.tenant.name else self._cause
        super().__init__(STATUS_OF_FAULT.get(fault, 502), shown)

    @property
    def loggable(self) -> str:
        return self._cause


class Upstream(Protocol):
    """A reply from the router's own connection to the engine, or by way of a gateway."""

    status: int
    headers: dict[str, str]
    shortcut: Shortcut | None

    @property
    def is_all_read(self) -> bool:
        """Whether it is known that `read` has no more to give."""

    async def read(self) -> bytes:
        """What has arrived, or nothing at the end."""


class ResponseStream:
    def __init__(
        self,
        attempt: Attempt,
        upstream: Upstream,
        scheduler: Scheduler,
        on_output: Callable[[Attempt, bool], None],
        prefill_counted: Callable[[Attempt], Awaitable[None]],
    ) -> None:
        self.attempt, self.status, self.headers = attempt, upstream.status, upstream.headers
        self.streamed = self.headers.get("content-type", "").startswith("text/event-stream")
        self._upstream, self._scheduler, self._on_output = upstream, scheduler, on_output
        self._prefill_counted = prefill_counted
        is_read = attempt.request.computes and self._is_ok
        self._reader = ReplyReader(self.streamed) if is_read else None
        self._editor = editor_for(attempt, self.streamed, self.status, scheduler.state.model_names)
        self.is_edited = self._editor is not None
        if attempt.request.tenant.name:
            self.headers = shown_headers(self.headers)
        if self.is_edited:
            self.headers = {k: v for k, v in self.headers.items() if k != "content-length"}
        parsed = attempt.request.parsed
        self._may_store = bool(parsed and parsed.stored and not attempt.is_prefill)
        self._held, self._ended = b"", False

    async def begin(self) -> None:
        """Reads ahead until it is known whether the node has taken the request."""
        self._held = await self._read()
        if self._is_undecided:
            # A hand-off that is going to fail takes seconds to do so.
            with suppress(TimeoutError):
                async with asyncio.timeout(None if self.attempt.prefill else HOLD_SECONDS):
                    while self._is_undecided and len(self._held) < MAX_HELD_BYTES:
                        self._held += await self._read()

    async def chunks(self, shortcut: Shortcut | None = None) -> AsyncIterator[bytes]:
        """The engine's bytes as they arrive, less those that went by the shortcut.

        Raises `EngineError` if they are not the whole answer.
        """
        attempt, chunk, self._held = self.attempt, self._held, b""
        while chunk or (not self._ended and (chunk := await self._read())):
            if shortcut and attempt.has_output and self.streamed and self._reader:
                noting = _noting(shortcut, self._reader, self._editor, attempt)
                self._upstream.shortcut, shortcut = noting, None
            if attempt.prefill and CACHED_COUNT.search(chunk):
                await self._prefill_counted(attempt)
            if chunk := self._editor.feed(chunk) if self._editor else chunk:
                attempt.awaiting_client = True
                yield chunk
                attempt.awaiting_client, chunk = False, b""
        if self._editor and (rest := self._editor.feed(b"")):
            yield rest

    async def as_refusal(self) -> Refusal:
        """The engine's error, for an edge that cannot pass it on as it is."""
        said = self._held or await self._read()
        if self._editor:
            said = self._editor.feed(said) + self._editor.feed(b"")
        return EngineRefusal(self.status, said[:MAX_ERROR_BYTES].decode(errors="replace"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A client may hang up as soon as it has the last event, before the reply's end is read."""
        if not self._ended and self.streamed:
            self._end(cut=True)

    @property
    def is_all_read(self) -> bool:
        return self._upstream.is_all_read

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
        attempt.usage, attempt.events = reader.usage, reader.events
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


def _noting(
    shortcut: Shortcut, reader: ReplyReader, editor: Editor | None, attempt: Attempt
) -> Shortcut:
    """Nearly every event of a stream goes this way, so it does no more than it must."""
    tail = reader.tail

    def pass_on(chunk: bytes) -> bool:
        if sent := (editor is None or editor.passes(chunk)) and shortcut(chunk):
            attempt.chunks += 1
            tail.append(chunk)
            if len(tail) > TRIM_EVERY_CHUNKS:
                reader.trim()
        return sent

    return pass_on
