"""The few edits to an engine's reply. Any other reaches the client byte for byte."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from kvhome.engines.reading import MAX_KEPT_BYTES
from kvhome.prompt.body import Json

EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")
CACHED_COUNT = re.compile(rb'"(cached|cache_read_input)_tokens"')
BOOTSTRAP_FIELD = re.compile(r"""(, )?['"]?bootstrap_\w+['"]?[:=] ?[^,} ]+""")


class Edit(NamedTuple):
    # Only JSON with this in it is changed. It has a quote, so escaped text cannot hold it.
    marker: bytes
    # Takes the JSON of an event or of a whole reply. It gives nothing to drop the event.
    change: Callable[[bytes], bytes]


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


def rename_model(name: str, only: str | None, event: bytes) -> bytes:
    """Names this model in place of any, or of `only`. The rest of the event is not parsed."""
    fields = msgspec.json.decode(event, type=dict[str, msgspec.Raw])
    if "model" in fields and (only is None or msgspec.json.decode(fields["model"]) == only):
        fields["model"] = msgspec.Raw(msgspec.json.encode(name))
    for part in fields.keys() & {"message", "response"}:
        if (inner := bytes(fields[part])).startswith(b"{"):
            fields[part] = msgspec.Raw(rename_model(name, only, inner))
    return msgspec.json.encode(fields)


def parsed(edit: Callable[[Json], bool]) -> Callable[[bytes], bytes]:
    """For an edit that changes the parsed event, and says whether the client is to get it."""

    def change(text: bytes) -> bytes:
        event = msgspec.json.decode(text, type=Json)
        before = msgspec.json.encode(event)
        if not edit(event):
            return b""
        after = msgspec.json.encode(event)
        return text if after == before else after

    return change


def hide_handoff(error: Json) -> bool:
    """SGLang's error for a bad request may quote all of it, with the fields that we added."""
    for name, value in error.items():
        if isinstance(value, str):
            error[name] = BOOTSTRAP_FIELD.sub("", value)
        elif isinstance(value, dict):
            hide_handoff(value)
    return True


class ReplyEditor:
    def __init__(self, streamed: bool, edits: Sequence[Edit]) -> None:
        self._streamed, self._edits = streamed, edits
        self._markers = {edit.marker for edit in edits}
        # The start of an event, or of a reply that is not streamed.
        self._held = bytearray()

    def _is_marked(self, text: bytes) -> bool:
        return any(map(text.__contains__, self._markers))

    def feed(self, chunk: bytes) -> bytes:
        """What the client is to get now. An empty chunk is the end."""
        is_whole_events = self._streamed and not self._held and chunk.endswith(b"\n\n")
        if is_whole_events and not self._is_marked(chunk):
            return chunk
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
        text = part[start:end]
        for marker, change in self._edits:
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                if marker in text and not (text := change(text)):
                    return b""
        return part[:start] + text + part[end:] if 0 <= start < end else part


class WholeReplyEditor:
    """Holds a reply back to its end, and then gives what `edit` makes of it."""

    def __init__(self, edit: Callable[[bytes], bytes]) -> None:
        self._edit, self._held = edit, bytearray()

    def feed(self, chunk: bytes) -> bytes:
        """An empty chunk is the end."""
        if not chunk:
            return self._edit(bytes(self._held))
        if len(self._held) < MAX_KEPT_BYTES:
            self._held += chunk
        return b""
