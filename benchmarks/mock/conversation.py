"""A coding agent's growing conversation, as the bytes of its requests."""

import json
import secrets
from functools import cache
from random import Random
from typing import Any

MODEL = "mock"
# Every message opens with the tag, which each conversation fills with random digits of its own.
TAG = b"task-0000000000000000"
# With its call, a result is near the public Claude Code trace's median of 741 new tokens a turn.
RESULT_BYTES = 2400
TOOLS, TOOL_BYTES, SYSTEM_BYTES = 12, 4000, 11_000
# Quotes, new lines and wide characters are much of the cost of reading JSON.
WORDS = (
    *("def", "return", "self.value", "for", "in", "if", "None", "result", "=", "items[index]"),
    *("request", "the", "and", "of", "await", "path.open()", '"name"', "→", "\n", "\n    "),
)


class Conversation:
    def __init__(self, size_bytes: int) -> None:
        self._tag = f"task-{secrets.token_hex(8)}".encode()
        # One that is too small for an agent's tools is a plain question.
        self._opening = _opening() if size_bytes > len(_opening()) else _question(size_bytes)
        self._exchanges = max(0, size_bytes - len(self._opening)) // len(_exchange(0))

    def next_body(self) -> bytes:
        """The first is about `size_bytes` long. Each later one adds a tool call and its result."""
        parts = [self._opening, *map(_exchange, range(self._exchanges)), b"]}"]
        self._exchanges += 1
        return b"".join(parts).replace(TAG, self._tag)


def short_body() -> bytes:
    return _encode(_request([{"role": "user", "content": f"task-{secrets.token_hex(8)}"}]))


@cache
def _opening() -> bytes:
    """A whole request, but for the brackets that close its messages."""
    functions = [
        {"name": f"tool{n}", "description": _text(TOOL_BYTES, f"tool {n}"), "parameters": {}}
        for n in range(TOOLS)
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    messages = [
        {"role": "system", "content": _text(SYSTEM_BYTES, "system")},
        {"role": "user", "content": _text(RESULT_BYTES, "user")},
    ]
    return _encode(_request(messages, tools=tools)).removesuffix(b"]}")


@cache
def _question(size_bytes: int) -> bytes:
    messages = [{"role": "user", "content": _text(size_bytes - 200, "question")}]
    return _encode(_request(messages)).removesuffix(b"]}")


@cache
def _exchange(number: int) -> bytes:
    function = {"name": "tool0", "arguments": json.dumps({"path": f"src/{number}.py"})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    said = {"role": "assistant", "content": _text(200, f"call {number}"), "tool_calls": [call]}
    heard = {"role": "tool", "tool_call_id": call["id"], "content": _text(RESULT_BYTES, number)}
    return b",%b,%b" % (_encode(said), _encode(heard))


def _request(messages: list[dict[str, str]], **more: Any) -> dict[str, Any]:
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return {"model": MODEL, **streaming, **more, "messages": messages}


def _text(size: int, seed: str | int) -> str:
    return " ".join([TAG.decode(), *Random(seed).choices(WORDS, k=size // 4)])[:size]


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()
