"""The fields of a request body that the router reads. The rest is skipped, never parsed."""

from typing import Any, TypeVar

import msgspec

from kvhome.errors import Refusal
from kvhome.prompt.api import Api

MAX_BODY_BYTES = 64 * 2**20

Json = dict[str, Any]


class Addressed(msgspec.Struct, kw_only=True):
    """Any inference request."""

    model: str | None = None


class Body(Addressed, kw_only=True):
    model: str
    stream: bool | None = None
    cache_salt: str | None = None

    # Session ids.
    prompt_cache_key: str | None = None
    metadata: Json | None = None

    # What a chat template may write into the first tokens.
    reasoning_effort: Any = None
    reasoning: Json | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    chat_template: Any = None
    chat_template_kwargs: Json | None = None
    documents: Any = None

    tools: list[Json] | None = None


class ChatBody(Body, kw_only=True):
    messages: list[Json]


class MessagesBody(ChatBody, kw_only=True):
    system: str | list[Json] | None = None


class CompletionsBody(Body, kw_only=True):
    prompt: str | list[Any]


class ResponsesBody(Body, kw_only=True):
    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None


BODIES: dict[Api, type[Body]] = {
    Api.CHAT: ChatBody,
    Api.COMPLETIONS: CompletionsBody,
    Api.MESSAGES: MessagesBody,
    Api.RESPONSES: ResponsesBody,
}

T = TypeVar("T", bound=Addressed)


def decode(data: bytes, shape: type[T]) -> T:
    """msgspec's errors name a field or a byte offset, and never quote the input."""
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.DecodeError as error:
        raise Refusal(400, f"Invalid request body: {error}") from None
    except UnicodeDecodeError:
        raise Refusal(400, "Invalid request body: it is not UTF-8") from None
    except RecursionError:
        raise Refusal(400, "Invalid request body: it is nested too deeply") from None
