"""A request as the ordered parts of its prompt, each in one canonical spelling.

Two requests that render the same prompt get the same bytes here. The bytes are about as long as
the rendered text, so their count stands in for a count of tokens.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash

from kvhome.errors import Refusal
from kvhome.prompt.body import (
    Body,
    ChatBody,
    CompletionsBody,
    Json,
    MessagesBody,
    ResponsesBody,
    parse,
)

# Of canonical text, for use until an engine has counted the tokens.
BYTES_PER_TOKEN = 4
# Vision models spend about a thousand tokens on an image, however long its base64 is.
MEDIA_BYTES = 4096

IN_MESSAGE = " in a message"
BILLING_HEADER = "x-anthropic-billing-header:"
TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text")
MEDIA_TYPES = (
    *("image", "image_url", "input_image", "image_embeds"),
    *("audio_url", "input_audio", "video_url", "file", "input_file", "document"),
)
# Keys of a message or a content block that no template writes out.
UNRENDERED = frozenset(
    {"cache_control", "id", "status", "signature", "annotations", "type"}
    | {"provider_specific_fields"}  # LiteLLM's
)


class Message(NamedTuple):
    text: bytes
    from_assistant: bool = False


class Tool(NamedTuple):
    name: str
    text: bytes


class Parts(NamedTuple):
    effort: bytes
    tools: list[Tool]
    system: bytes
    messages: list[Message]


class Outline(NamedTuple):
    """The parts, with the tools and the messages not parsed yet."""

    effort: bytes
    tools: msgspec.Raw
    system: bytes
    messages: Sequence[msgspec.Raw | Message]


def split(body: Body) -> Parts:
    effort, tools, system, messages = outline(body)
    return Parts(effort, read_tools(tools), system, list(map(read_message, messages)))


def outline(body: Body) -> Outline:
    system: Any = None
    if isinstance(body, CompletionsBody):
        return Outline(b"", msgspec.Raw(b"null"), b"", [Message(_plain(body.prompt))])
    if isinstance(body, ResponsesBody):
        system, items = body.instructions, body.input
    else:
        assert isinstance(body, ChatBody)
        system, items = body.system if isinstance(body, MessagesBody) else None, body.messages

    # Where a request has a field for the system prompt, its messages are all conversation.
    leading = [] if system or isinstance(items, str) else list(_instructions(items))
    system_text = b"\x1e".join(map(_system, [system] if system else leading))
    if isinstance(items, str):
        question = _message({"role": "user", "content": items})
        return Outline(_effort(body), body.tools, system_text, [question])
    return Outline(_effort(body), body.tools, system_text, items[len(leading) :])


def read_tools(tools: msgspec.Raw) -> list[Tool]:
    return [_tool(tool) for tool in parse(tools, list[Json] | None, " in `tools`") or ()]


def read_message(message: msgspec.Raw | Message) -> Message:
    return message if isinstance(message, Message) else _message(parse(message, Json, IN_MESSAGE))


class _Role(msgspec.Struct):
    role: Any = None


def _instructions(messages: list[msgspec.Raw]) -> Iterator[Any]:
    """Developer messages after the first are context, which agents move about in the history."""
    for message in messages:
        if (role := parse(message, _Role, IN_MESSAGE).role) in ("system", "developer"):
            yield parse(message, Json, IN_MESSAGE).get("content")
        if role != "system":
            return


def _plain(prompt: str | list[Any]) -> bytes:
    """Text or token ids. A batch goes to one node, chosen by its first prompt."""
    if isinstance(prompt, str):
        return prompt.encode()
    if prompt and isinstance(prompt[0], str | list):
        return _plain(prompt[0])
    try:
        return array("I", prompt).tobytes()
    except (TypeError, OverflowError):
        raise Refusal(400, "Invalid request body: `prompt` must be text or token ids") from None


def _effort(body: Body) -> bytes:
    thinking = body.thinking or {}
    settings = {
        "reasoning_effort": body.reasoning_effort,
        "reasoning": (body.reasoning or {}).get("effort"),
        "output_config": (body.output_config or {}).get("effort"),
        "thinking": thinking.get("type"),
        "budget_tokens": thinking.get("budget_tokens"),
        "chat_template": body.chat_template,
        "chat_template_kwargs": body.chat_template_kwargs or None,
        "documents": body.documents,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    return msgspec.json.encode(given, order="sorted") if given else b""


def _tool(tool: Json) -> Tool:
    """The engine rebuilds the wrapper, but writes the schema with its keys in the order given."""
    function = tool.get("function")
    fields = function if isinstance(function, dict) else tool
    name = str(fields.get("name") or tool.get("type"))  # a built-in tool has only a type
    rendered = sorted(item for item in fields.items() if _is_rendered(*item))
    return Tool(name, msgspec.json.encode({"name": name} | dict(rendered)))


def _system(content: Any) -> bytes:
    """Without Claude Code's billing block, which changes on every request."""
    if isinstance(content, list):
        content = [block for block in content if not _is_billing(block)]
    elif isinstance(content, str) and content.startswith(BILLING_HEADER):
        content = content.partition("\n")[2]
    return _content(content)


def _is_billing(block: Any) -> bool:
    text = block.get("text") if isinstance(block, dict) else None
    return isinstance(text, str) and text.startswith(BILLING_HEADER)


def _message(message: Json) -> Message:
    role, kind = message.get("role"), message.get("type")
    # On Responses the model's turn is several items, and only its text has a role.
    by_model = role is None and isinstance(kind, str) and kind.endswith(("reasoning", "_call"))
    return Message(b"\x1e" + _fields(message), role == "assistant" or by_model)


def _fields(block: Json) -> bytes:
    """Content comes last, so that a longer message begins with the bytes of a shorter one."""
    others = [
        b"%b=%b\x1d" % (key.encode(), _field(key, value))
        for key, value in sorted(block.items())
        if key != "content" and _is_rendered(key, value)
    ]
    return b"".join(others) + _content(block.get("content"))


def _field(key: str, value: Any) -> bytes:
    return _content(value) if key == "output" else msgspec.json.encode(_call(key, value))


def _call(key: str, value: Any) -> Any:
    """Tool calls by name and arguments alone: SDKs differ in the keys around those."""
    if key != "tool_calls" or not isinstance(value, list):
        return value
    functions = [call.get("function", call) if isinstance(call, dict) else call for call in value]
    return [sorted(each.items()) if isinstance(each, dict) else each for each in functions]


def _is_rendered(key: str, value: Any) -> bool:
    return key not in UNRENDERED and bool(value)


def _content(content: Any) -> bytes:
    if isinstance(content, str):
        return content.encode()
    if isinstance(content, list):
        return b"\x1f".join([_content(block) for block in content])
    if not isinstance(content, dict):
        return b"" if content is None else msgspec.json.encode(content)
    kind = content.get("type")
    if kind in TEXT_TYPES:
        return _content(content.get("text"))
    if kind in MEDIA_TYPES and not _is_text_document(content):
        digest = xxhash.xxh3_128_digest(_fields(content))
        return digest * (MEDIA_BYTES // len(digest))
    return _fields(content)


def _is_text_document(block: Json) -> bool:
    source = block.get("source")
    return isinstance(source, dict) and source.get("type") == "text"
