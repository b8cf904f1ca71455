"""A prompt as two chains of keyed hashes: one over all of it, and one over its messages alone."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from xxhash import xxh3_128_digest

from kvhome.prompt.body import Body, CompletionsBody, ResponsesBody
from kvhome.prompt.parts import Tool, split

# About 500 tokens: fine enough to find a shared beginning, coarse enough to be cheap.
PIECE_BYTES = 2048
# Marks for this many tools take a quarter of a branch's record. A longer list gets none.
MAX_MARKED_TOOLS = 128


@dataclass(frozen=True, slots=True)
class Key:
    """The state of a hash chain. It starts from the secret, and only a quarter is ever shown."""

    state: bytes = b""

    def within(self, *scopes: str) -> "Key":
        state = self.state
        for scope in scopes:
            state = sha256(state + scope.encode(errors="surrogateescape")).digest()
        return Key(state)

    def hash(self, *scopes: str) -> int:
        return _shown(self.within(*scopes).state)


class Head(NamedTuple):
    """The parts ahead of the messages, each hashed alone. 0 if absent."""

    effort: int = 0
    tools: int = 0
    system: int = 0


class OpenEnd(NamedTuple):
    """A last part that may be a longer version of another prompt's."""

    text: bytes
    # The chain's state before each of its pieces.
    states: list[bytes]

    def __repr__(self) -> str:
        return "OpenEnd(...)"


@dataclass(frozen=True, slots=True, kw_only=True)
class Fingerprint:
    model: str
    # hashes[i] names the first sizes[i] bytes of the prompt. Piece 0 is the scope, of size 0.
    hashes: Sequence[int]
    sizes: Sequence[int]
    head: Head
    # The piece that ends the head.
    head_piece: int = 0
    # The messages chain, up to the first of the assistant's replies and after each of them.
    opening: int = 0
    replies: Sequence[int] = ()
    # The same chain after every message.
    messages: Sequence[int] = ()
    # Each hashed alone: the last message, and the one that the last reply answers.
    last_message: int = 0
    answered: int = 0
    # The bytes before the last reply, which the request before this one had too.
    answered_size: int = 0
    # For each tool, two bytes of the hash of its name and two of the hash of its definition.
    tool_marks: bytes = b""
    open_end: OpenEnd | None = None
    # Known only when the prompt is token ids.
    tokens: int | None = None
    # The hash of `previous_response_id`: the prompt goes on from state that one engine keeps.
    previous_response: int = 0

    @property
    def size(self) -> int:
        return self.sizes[-1]

    def hash_at(self, size: int) -> int | None:
        """The tip of a prompt made of this one's first `size` bytes, where that can be told."""
        if size > self.size:
            return None
        piece = bisect_left(self.sizes, size)
        if self.sizes[piece] == size:
            return self.hashes[piece]
        if self.open_end is None or size < self.size - len(self.open_end.text):
            return None
        text, states = self.open_end
        end = size - (self.size - len(text))
        whole = end // PIECE_BYTES
        return _shown(_link(states[whole], text[whole * PIECE_BYTES : end]))


def fingerprint(body: Body, key: Key) -> Fingerprint:
    parts = split(body)
    previous = (body.previous_response_id or "") if isinstance(body, ResponsesBody) else ""
    # Not scoped by model, so that a conversation is known again after a change of model.
    dialogue = key.within("messages", body.cache_salt or "", previous).state
    states = [key.within("prompt", body.model, body.cache_salt or "", previous).state]
    sizes = array("I", [0])

    def add(text: bytes) -> None:
        for start in range(0, len(text), PIECE_BYTES):
            piece = text[start : start + PIECE_BYTES]
            states.append(_link(states[-1], piece))
            sizes.append(sizes[-1] + len(piece))

    for text in (parts.effort, b"".join(tool.text for tool in parts.tools), parts.system):
        add(text)
    tools = [_link(key.state, tool.text) for tool in parts.tools]
    head_piece = len(states) - 1

    opening, replies, replying, last_starts = dialogue, array("Q"), False, 0
    messages, digest, answered, answered_size = array("Q"), b"", b"", 0
    for text, from_assistant in parts.messages:
        last_starts = len(states) - 1
        if from_assistant and not replying:
            answered, answered_size = digest, sizes[-1]
            replies.append(0)
        add(text)
        digest = xxh3_128_digest(text)
        dialogue = sha256(dialogue + digest).digest()
        messages.append(_shown(dialogue))
        if from_assistant:
            replies[-1] = messages[-1]
        elif not replies:
            opening = dialogue
        replying = from_assistant

    last = parts.messages[-1].text if parts.messages else b""
    plain = body.prompt if isinstance(body, CompletionsBody) else None
    is_open = bool(last) and (plain is not None or len(last) > PIECE_BYTES)
    return Fingerprint(
        model=body.model,
        hashes=array("Q", map(_shown, states)),
        sizes=sizes,
        head=Head(*(_alone(key, text) for text in (parts.effort, b"".join(tools), parts.system))),
        head_piece=head_piece,
        opening=_shown(opening),
        replies=replies,
        messages=messages,
        last_message=_alone(key, digest),
        answered=_alone(key, answered),
        answered_size=answered_size,
        tool_marks=_marks(key, parts.tools, tools),
        open_end=OpenEnd(last, states[last_starts:]) if is_open else None,
        tokens=len(plain) if isinstance(plain, list) and plain and type(plain[0]) is int else None,
        previous_response=key.hash("response", previous) if previous else 0,
    )


def _alone(key: Key, text: bytes) -> int:
    return _shown(_link(key.state, text)) if text else 0


def _marks(key: Key, tools: Sequence[Tool], states: Sequence[bytes]) -> bytes:
    if len(tools) > MAX_MARKED_TOOLS:
        return b""
    names = (key.within(tool.name).state for tool in tools)
    return b"".join(name[:2] + state[:2] for name, state in zip(names, states, strict=True))


def _link(state: bytes, text: bytes) -> bytes:
    """xxh3 reads the text, for speed; SHA-256 keeps a reader of etcd from testing a guess."""
    return sha256(state + xxh3_128_digest(text)).digest()


def _shown(state: bytes) -> int:
    return int.from_bytes(state[:8])
