"""The requests of each API, reduced to what an engine acts on."""

from typing import Annotated, ClassVar

import msgspec

from kvhome_workers.simulated.wire.errors import Json, invalid
from kvhome_workers.simulated.wire.template import Message, Part, render, without_billing
from kvhome_workers.simulated.wire.tokens import from_ids, tokenize

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Texts = str | list[TokenId | str | list[TokenId]]  # one prompt or several, as text or as ids


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = False
    stream_options: Json | None = None
    cache_salt: str | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False

    def tokens(self) -> bytes:
        raise NotImplementedError

    def output_limit(self) -> int | None:
        return self.max_tokens


class CompletionBody(Body, kw_only=True):
    prompt: Texts

    def tokens(self) -> bytes:
        first, *others = each_prompt(self.prompt)
        if others:
            raise invalid("the simulated engine takes one prompt a request")
        return first


class ChatBody(Body, kw_only=True):
    messages: list[Message]
    tools: list[Json] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    max_completion_tokens: int | None = None

    def tokens(self) -> bytes:
        options = {"effort": self.reasoning_effort} | (self.chat_template_kwargs or {})
        return tokenize(render(options, self.tools, self.messages))

    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class TokenizeBody(ChatBody, kw_only=True):
    messages: list[Message] = []
    prompt: str | None = None

    def tokens(self) -> bytes:
        if self.prompt is None and not self.messages:
            raise invalid("either `prompt` or `messages` is required")
        return super().tokens() if self.prompt is None else tokenize(self.prompt)


class Thinking(msgspec.Struct):
    type: str
    budget_tokens: Annotated[int, msgspec.Meta(ge=1024)] | None = None


class CountTokensBody(Body, kw_only=True):
    drops_billing: ClassVar[bool] = True

    messages: list[Message]
    system: str | list[Part] | None = None
    tools: list[Json] | None = None
    thinking: Thinking | None = None
    output_config: Json | None = None
    chat_template_kwargs: Json | None = None

    def tokens(self) -> bytes:
        options = {"effort": (self.output_config or {}).get("effort"), "thinking": self.thinking}
        messages = [Message(role="system", content=self.system), *self.messages]
        if self.drops_billing:
            messages = list(map(without_billing, messages))
        return tokenize(render(options | (self.chat_template_kwargs or {}), self.tools, messages))


class MessagesBody(CountTokensBody, kw_only=True):
    def __post_init__(self) -> None:
        if self.max_tokens is None or self.max_tokens < 1:
            raise ValueError("max_tokens is required and must be positive")
        if self.thinking and (self.thinking.budget_tokens or 0) >= self.max_tokens:
            raise ValueError("thinking.budget_tokens must be less than max_tokens")


class ResponsesBody(Body, kw_only=True):
    input: str | list[Message]
    instructions: str | None = None
    tools: list[Json] | None = None
    reasoning: Json | None = None
    chat_template_kwargs: Json | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    store: bool | None = True

    def items(self) -> list[Message]:
        if isinstance(self.input, str):
            return [Message(role="user", content=self.input)]
        return self.input

    def tokens(self) -> bytes:
        options = {"effort": (self.reasoning or {}).get("effort")}
        messages = [Message(role="system", content=self.instructions), *self.items()]
        return tokenize(render(options | (self.chat_template_kwargs or {}), self.tools, messages))

    def output_limit(self) -> int | None:
        return self.max_output_tokens


class EmbeddingBody(Body, kw_only=True):
    input: Texts
    encoding_format: str = "float"


def each_prompt(texts: Texts) -> list[bytes]:
    if isinstance(texts, str):
        return [tokenize(texts)]
    ids = [item for item in texts if isinstance(item, int)]
    if len(ids) == len(texts):
        return [from_ids(ids)]
    if ids:
        raise invalid("a prompt mixes token ids with other things")
    prompts = [item for item in texts if not isinstance(item, int)]
    return [tokenize(item) if isinstance(item, str) else from_ids(item) for item in prompts]
