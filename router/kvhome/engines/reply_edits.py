"""The few edits to an engine's reply. Any other reaches the client byte for byte."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from kvhome.engines.reading import MAX_KEPT_BYTES
from kvhome.prompt.body import Json

EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")
CACHED_COUNT = re.compile(rb'"(cached|cache_read_input)_tokens"')
BOOTSTRAP_FIELD = re.compile(r"""(, )?['"]?bootstrap_\w+['"]?[:=] ?[^,} ]+""")

# Changes an event or a whole reply in place, and says whether the client is to get it.
Edit = Callable[[Json], bool]


def hide_usage(event: Json) -> bool:
    """For a client that did not ask for it, and may take an event with no choices for a fault."""
    return bool(event.get("choices") or event.get("error") or not event.get("usage"))


def limit_cached(event: Json, most_tokens: float) -> bool:
    """A decode node counts as cached what a prefill node has only just computed for it."""
    for part in (event, event.get("message"), event.get("response")):
        if not (isinstance(part, dict) and isinstance(usage := part.get("usage"), dict)):
            continue
        for details in (usage.get("prompt_tokens_details"), usage.get("input_tokens_details")):
            if isinstance(details, dict) and isinstance(details.get("cached_tokens"), int):
                details["cached_tokens"] = min(details["cached_tokens"], most_tokens)
        # Messages counts the two apart.
        read, uncached = usage.get("cache_read_input_tokens"), usage.get("input_tokens")
        if isinstance(read, int) and isinstance(uncached, int) and read > most_tokens:
            usage["cache_read_input_tokens"] = most_tokens
            usage["input_tokens"] = uncached + read - most_tokens
    return True


def rename_model(event: Json, path: str, name: str) -> bool:
    for part in (event, event.get("message"), event.get("response")):
        if isinstance(part, dict) and part.get("model") == path:
            part["model"] = name
    return True


def hide_handoff(error: Json) -> bool:
    """SGLang's error for a bad request may quote all of it, with the fields that we added."""
    for name, value in error.items():
        if isinstance(value, str):
            error[name] = BOOTSTRAP_FIELD.sub("", value)
        elif isinstance(value, dict):
            hide_handoff(value)
    return True


class ReplyEditor:
    """Parses only events that have a marker in them, which quoted text cannot, being escaped."""

    def __init__(self, streamed: bool, markers: Sequence[bytes], *edits: Edit) -> None:
        self._streamed, self._markers, self._edits = streamed, markers, edits
        # The start of an event, or of a reply that is not streamed.
        self._held = bytearray()

    def passes(self, chunk: bytes) -> bool:
        """Whether the chunk is whole events that need no edit, and so need not be fed."""
        return not self._held and chunk.endswith(b"\n\n") and not self._is_marked(chunk)

    def _is_marked(self, text: bytes) -> bool:
        return any(map(text.__contains__, self._markers))

    def feed(self, chunk: bytes) -> bytes:
        """What the client is to get now. An empty chunk is the end."""
        self._held += chunk
        if not chunk:
            ready = [bytes(self._held)]
            self._held.clear()
        elif self._streamed and b"\n" in chunk:
            *ready, rest = EVENT_END.split(bytes(self._held))
            self._held[:] = rest
        else:
            ready = []
        if len(self._held) > MAX_KEPT_BYTES:  # too long to be read, here as elsewhere
            ready.append(bytes(self._held))
            self._held.clear()
        return b"".join(self._edited(part) if self._is_marked(part) else part for part in ready)

    def _edited(self, part: bytes) -> bytes:
        start = part.find(b"{")
        end = part.rfind(b"}") + 1
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            event = msgspec.json.decode(memoryview(part)[start:end], type=Json)
            before = msgspec.json.encode(event)
            if not all(edit(event) for edit in self._edits):
                return b""
            if (after := msgspec.json.encode(event)) != before:
                return part[:start] + after + part[end:]
        return part


class WholeReplyEditor:
    """Holds a reply back to its end, and then gives what `edit` makes of it."""

    def __init__(self, edit: Callable[[bytes], bytes]) -> None:
        self._edit, self._held = edit, bytearray()

    def passes(self, chunk: bytes) -> bool:
        return False

    def feed(self, chunk: bytes) -> bytes:
        """An empty chunk is the end."""
        if not chunk:
            return self._edit(bytes(self._held))
        if len(self._held) < MAX_KEPT_BYTES:
            self._held += chunk
        return b""
