"""The tokenizer: a token is four bytes, and its id is those bytes read as a number."""

import random
import struct
from array import array
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from kvhome_workers.simulated.blocks import Prompt

TOKEN_BYTES = 4

# One token each, and nothing in them needs escaping in JSON.
_VOCABULARY = "the fox ran far and saw one old owl who had his own way out for now but not yet"
_WORDS = [f" {word}" for word in _VOCABULARY.split()]


def tokenize(text: str) -> bytes:
    data = text.encode()
    return data + b" " * (-len(data) % TOKEN_BYTES)


def to_ids(tokens: bytes) -> Sequence[int]:
    return struct.unpack(f"<{len(tokens) // TOKEN_BYTES}I", tokens)


def from_ids(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(ids)}I", *ids)


def to_prompt(tokens: bytes, block_size: int, model: str, salt: str | None) -> Prompt:
    """Chains a hash over the whole blocks, starting from the model and the salt."""
    last = xxh3_64_intdigest(repr((model, salt or "")).encode())
    size = block_size * TOKEN_BYTES
    ends = range(size, len(tokens) + 1, size)
    ids = [last := xxh3_64_intdigest(tokens[end - size : end], last) for end in ends]
    return Prompt(len(tokens) // TOKEN_BYTES, array("Q", ids))


def reply_words(tokens: bytes, count: int) -> list[str]:
    """The same prompt always gets the same reply, and other prompts get others."""
    return random.Random(xxh3_64_intdigest(tokens)).choices(_WORDS, k=count)
