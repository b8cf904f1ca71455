"""What the router learns from a reply as it passes: the first token, the response id, the usage.

A stream is parsed up to its first token and at its end. The events between are only passed on.
"""

import re

import msgspec

from kvhome.engines.dialects import DIALECTS
from kvhome.placement.health import Fault
from kvhome.placement.usage import NO_USAGE, Usage

# Usage is in the last event, or in the one before a closing event.
TAIL_EVENTS = 3
TRIM_EVERY_CHUNKS = 64
# Of one event, or of a reply that is not streamed. A longer one passes unread, but for the usage
# near the end of such a reply.
MAX_KEPT_BYTES, USAGE_WITHIN_BYTES = 16 * 2**20, 4096
USAGE = re.compile(rb'"usage": ?\{(?:[^{}]|\{[^{}]*\})*\}')
# Engines put an event's data on one line. JSON's readers pass over a carriage return at its end.
EVENT_DATA = re.compile(rb"\ndata:[ \t]*(.*)")
# These can be sent before prefill has ended.
PREAMBLE = ("response.created", "response.queued", "response.in_progress", "message_start", "ping")
ENDINGS = ("message_stop", "response.completed", "response.incomplete")
# An event of Messages or Responses has its own type first or last.
EVENT_TYPE = re.compile(rb'"type": ?"((?:response\.|message_|content_block_|error)[a-z_.]*)"')
TYPE_WITHIN_BYTES = 100
# A proxy or an engine that is set up wrongly says these too, so another node may not.
DENIALS = (401, 403, 404, 405, 407)
# On Responses, SGLang gives a failed hand-off the status of a bad request.
FAILED_TRANSFER = re.compile(rb'\{"error": ?\{"message": ?"500: Decode transfer failed')
# An error event names its HTTP status on chat and completions.
ERROR_CODE = re.compile(rb'"code": ?([345]\d\d)\b')


def fault_of(status: int | None, text: bytes) -> Fault:
    """What an error means, from its status, if it has one, and the start of its text."""
    if status in (429, 503) or (not status and any(d.says_busy.search(text) for d in DIALECTS)):
        return Fault.BUSY
    # From its very start, since the rest of a 400 may quote the request.
    if status == 400 and any(each.says_busy.match(text) for each in DIALECTS):
        return Fault.BUSY
    if status == 400 and FAILED_TRANSFER.match(text):
        return Fault.ERROR
    if status in (None, 400) and any(each.says_too_long.search(text) for each in DIALECTS):
        return Fault.TOO_LONG
    if status is None:
        return Fault.INVALID if b'"invalid_request_error"' in text else Fault.ERROR
    if status in DENIALS or status < 400:
        return Fault.DENIED
    return Fault.INVALID if status < 500 else Fault.ERROR


class _Details(msgspec.Struct):
    cached_tokens: int | None = None
    # vLLM's names for the same count, on chat and on Responses.
    created_cache_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Counts(msgspec.Struct):
    # Chat and completions, then DeepSeek's name for the same.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: int | None = None
    # All that reranking counts.
    total_tokens: int | None = None
    # Responses and Messages.
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    # Messages counts these two outside `input_tokens`.
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    def usage(self) -> Usage:
        details = self.prompt_tokens_details or self.input_tokens_details or _Details()
        read, written = self.cache_read_input_tokens, self.cache_creation_input_tokens
        total = self.prompt_tokens
        if total is None and self.input_tokens is not None:
            total = self.input_tokens + (read or 0) + (written or 0)
        if total is None and self.completion_tokens is None and self.output_tokens is None:
            total = self.total_tokens
        return Usage(
            total,
            _first(details.cached_tokens, read, self.prompt_cache_hit_tokens),
            _first(self.completion_tokens, self.output_tokens),
            _first(details.created_cache_tokens, details.cache_write_tokens, written),
        ).checked()


def _first(*counts: int | None) -> int | None:
    for count in counts:
        if count is not None:
            return count
    return None


class _Whole(msgspec.Struct):
    id: str | None = None
    error: object = None
    usage: _Counts | None = None


class _Choice(msgspec.Struct):
    delta: dict[str, object] | None = None
    text: str | None = None
    finish_reason: str | None = None


class Event(_Whole):
    """One event of any API's stream, or a reply that is not streamed."""

    type: str | None = None
    choices: list[_Choice] = []
    response: _Whole | None = None
    message: _Whole | str | None = None

    @property
    def whole(self) -> _Whole:
        inner = self.response or self.message
        return inner if isinstance(inner, _Whole) else self

    @property
    def failed(self) -> bool:
        return self.error is not None or self.type in ("error", "response.failed")

    @property
    def ends_answer(self) -> bool:
        return self.failed or self.type in ENDINGS

    @property
    def has_output(self) -> bool:
        if self.failed or self.type is not None:
            return not self.failed and self.type not in PREAMBLE
        for choice in self.choices:
            said = (choice.delta or {}) | {"role": None}
            if choice.text is not None or choice.finish_reason or any(said.values()):
                return True
        return False


_decode_event = msgspec.json.Decoder(Event).decode


def parse_event(data: bytes) -> Event:
    """An empty event stands for `[DONE]`. Of one that we cannot read, at least the type is told."""
    try:
        return _decode_event(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        found = EVENT_TYPE.search(data[:TYPE_WITHIN_BYTES] + data[-TYPE_WITHIN_BYTES:])
        return Event(type=found[1].decode() if found else None)


class EventSplitter:
    """Server-sent events, out of chunks that may end anywhere."""

    def __init__(self) -> None:
        # From the line break before it.
        self._unfinished = bytearray(b"\n")

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes."""
        self._unfinished += chunk
        if b"\n" not in chunk:
            del self._unfinished[MAX_KEPT_BYTES:]
            return []
        end = self._unfinished.rindex(b"\n")
        events = EVENT_DATA.findall(self._unfinished, 0, end)
        del self._unfinished[:end]
        return events


class ReplyReader:
    def __init__(self, streamed: bool) -> None:
        self.streamed = streamed
        self.has_output = False
        # What the first error in it means.
        self.fault: Fault | None = None
        # Known after `finish`: whether the last event came, and whether at least a choice finished.
        self.ended = self.finished = False
        self.response_id: str | None = None
        self.usage = NO_USAGE
        self._splitter = EventSplitter()
        # Its latest chunks. Once a stream has output, `feed` only adds to these and trims them.
        self.tail: list[bytes] = []
        self._unparsed_bytes = 0
        # Known after `finish`: about how many events it had.
        self.events = 0

    def feed(self, chunk: bytes) -> None:
        if not self.streamed:
            self._unparsed_bytes += len(chunk)
            self.tail.append(chunk)
            if self._unparsed_bytes > MAX_KEPT_BYTES:
                self.tail = [b"".join(self.tail)[-USAGE_WITHIN_BYTES:]]
            return
        self.tail.append(chunk)
        if len(self.tail) > TRIM_EVERY_CHUNKS:
            self.trim()
        for data in () if self.has_output else self._splitter.feed(chunk):
            self._note(event := parse_event(data))
            if event.has_output and not self.fault:
                self.has_output = True
                return

    def trim(self) -> None:
        tail = self._last_events()
        self.events -= tail.count(b"data:")
        # The middle of what is too long goes, so that its events still have their starts.
        half = MAX_KEPT_BYTES // 2
        self.tail[:] = [tail if len(tail) <= 2 * half else tail[:half] + tail[-half:]]

    def finish(self) -> None:
        if self.streamed:
            events = EVENT_DATA.findall(b"\n" + self._last_events())
        elif self._unparsed_bytes > MAX_KEPT_BYTES:
            events = [b"{%b}" % found for found in USAGE.findall(b"".join(self.tail))[-1:]]
        else:
            events = [b"".join(self.tail)]
        for data in events:
            if data.startswith(b"[DONE]"):
                self.ended = True
                continue
            self._note(event := parse_event(data))
            self.ended |= event.ends_answer
            for choice in event.choices:
                self.finished |= bool(choice.finish_reason)
        self.ended |= self._unparsed_bytes > 0

    def _last_events(self) -> bytes:
        tail = b"".join(self.tail)
        start, self.events = len(tail), self.events + tail.count(b"data:")
        for _ in range(TAIL_EVENTS):
            if (start := tail.rfind(b"\ndata:", 0, start)) < 0:
                return tail
        return tail[start:]

    def _note(self, event: Event) -> None:
        if event.failed and not self.fault:
            # The error alone, since a failed response repeats the request's instructions.
            text = msgspec.json.encode(event.error or event.whole.error or event.message)
            code = ERROR_CODE.search(text)
            self.fault = fault_of(int(code[1]) if code else None, text)
        whole = event.whole
        self.response_id = self.response_id or whole.id
        if whole.usage:
            usage = whole.usage.usage()
            self.usage = usage if self.usage == NO_USAGE else Usage(*map(_first, usage, self.usage))
