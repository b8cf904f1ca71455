"""The first text in which two requests differ. Only `kvhome explain` may call this."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import zip_longest

from msgspec import Struct

from kvhome.prompt.body import Body
from kvhome.prompt.parts import outline, split

SAME_BYTES = 40
DIFFERENT_BYTES = 60
# Long enough that two prompts in one language have few in common by chance.
PHRASE_BYTES = 12
SEPARATORS = dict.fromkeys(b"\x1d\x1e\x1f", " ")


class Difference(Struct):
    # Such as `tool 3 (grep)`.
    place: str
    # What both have just before it, then how each goes on.
    same: str
    before: str
    after: str


def first_difference(before: Body, after: Body) -> tuple[int, Difference | None]:
    """And how many bytes of the prompt come before it."""
    if before.model != after.model:
        return 0, Difference("model", "", before.model or "", after.model or "")
    size = 0
    for olds, news in zip(_sections(before), _sections(after), strict=True):
        for (old_place, old), (place, new) in zip_longest(olds, news, fillvalue=("", b"")):
            if old != new:
                at = _shared_length(old, new)
                same = _shown(new[max(0, at - SAME_BYTES) : at])
                rest = (_shown(text[at : at + DIFFERENT_BYTES]) for text in (old, new))
                return size + at, Difference(place or old_place, same, *rest)
            size += len(new)
    return size, None


def has_other_system(before: Body, after: Body) -> bool:
    """Whether the system prompt is another one altogether, and not an edit of the same."""
    old, new = _phrases(before), _phrases(after)
    return len(old & new) < min(len(old), len(new)) / 2


def _phrases(body: Body) -> set[bytes]:
    """By bytes, since not every language has spaces."""
    text = outline(body).system
    return {text[at : at + PHRASE_BYTES] for at in range(len(text) - PHRASE_BYTES + 1)}


def _sections(body: Body) -> Iterator[list[tuple[str, bytes]]]:
    parts = split(body)
    yield [("effort and template settings", parts.effort)]
    yield [(f"tool {n} ({tool.name})", tool.text) for n, tool in enumerate(parts.tools, 1)]
    yield [("system prompt", parts.system)]
    yield [(f"message {n}", message.text) for n, message in enumerate(parts.messages, 1)]


def _shared_length(old: bytes, new: bytes) -> int:
    """Back to the start of a character."""
    lengths = range(1, min(len(old), len(new)) + 1)
    length = bisect_left(lengths, True, key=lambda length: old[:length] != new[:length])
    while 0 < length < len(new) and new[length] & 0xC0 == 0x80:
        length -= 1
    return length


def _shown(text: bytes) -> str:
    return text.lstrip(b"\x1e").decode(errors="ignore").translate(SEPARATORS)
