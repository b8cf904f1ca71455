"""A chat template: effort and template settings, tools, then the messages."""

from collections.abc import Iterable
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from kvhome_workers.simulated.wire.errors import Json

MEDIA_TOKENS = 512  # an image or a file costs about this, however long its base64 is
BILLING_BLOCK = "x-anthropic-billing-header"
TOOL_KEYS = ("name", "description", "parameters", "input_schema", "format", "tools")


class Part(msgspec.Struct):
    """A piece of content in any of the APIs, with only the fields that a model sees."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    name: str | None = None
    input: Any = None
    arguments: Any = None
    function: "Part | None" = None
    content: "str | list[Part] | Part | None" = None
    output: "str | list[Part] | Part | None" = None
    summary: "list[Part] | None" = None
    source: Any = None
    image_url: Any = None
    input_audio: Any = None
    file: Any = None
    file_data: Any = None


class Message(Part):
    """A message, or one of the other items in the input of Responses."""

    role: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Part] | None = None


def render(options: Json, tools: list[Json] | None, messages: Iterable[Message]) -> str:
    chosen = sorted(key for key in options if options[key] is not None)
    text = [f"<|{key}|>{_json(options[key])}\n" for key in chosen]
    text += map(_tool, tools or ())
    text += map(_message, messages)
    return "".join([*text, "<|assistant|>\n"])


def _tool(tool: Json) -> str:
    fields = tool["function"] if isinstance(tool.get("function"), dict) else tool
    shown = [fields[key] for key in TOOL_KEYS if fields.get(key) is not None]
    return f"<|tool|>{_json(shown or tool.get('type'))}\n"


def _message(message: Message) -> str:
    thought = message.reasoning or message.reasoning_content or ""
    body = _part(message) + _content(message.tool_calls)
    if message.role == "system" and not body:
        return ""
    return f"<|{message.role or message.type}|>\n{thought}{body}<|end|>\n"


def _content(content: str | list[Part] | Part | None) -> str:
    if isinstance(content, Part):
        return _part(content)
    return "".join(map(_part, content)) if isinstance(content, list) else content or ""


def _part(part: Part) -> str:
    if part.text is not None:
        return part.text
    if media := part.source or part.image_url or part.input_audio or part.file or part.file_data:
        return xxh3_64_hexdigest(msgspec.json.encode(media)) * (MEDIA_TOKENS // 4)
    if (arguments := part.input if part.arguments is None else part.arguments) is not None:
        return f"<|call|>{part.name} {arguments if type(arguments) is str else _json(arguments)}"
    inner = part.function or part.content or part.output or part.summary or part.thinking
    return _content(inner)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def without_billing(message: Message) -> Message:
    """vLLM drops Claude Code's billing block from the system prompts of the Messages API."""
    if message.role != "system":
        return message
    parts = (
        message.content if isinstance(message.content, list) else [Part(content=message.content)]
    )
    kept = [part for part in parts if not _part(part).startswith(BILLING_BLOCK)]
    return Message(role="system", content=kept)
