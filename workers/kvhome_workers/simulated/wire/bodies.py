"""The requests of each API, reduced to what an engine acts on."""

from typing import Annotated

import msgspec

from kvhome_workers.simulated.settings import EngineSettings
from kvhome_workers.simulated.wire import system_messages
from kvhome_workers.simulated.wire.errors import Json, invalid
from kvhome_workers.simulated.wire.template import Message, Part, render
from kvhome_workers.simulated.wire.tokens import from_ids, tokenize

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Texts = str | list[TokenId | str | list[TokenId]]  # one prompt or several, as text or as ids


class TransferParams(msgspec.Struct):
    """What vLLM reads of `kv_transfer_params`."""

    do_remote_decode: bool | None = False
    do_remote_prefill: bool | None = False
    remote_host: str | None = None
    remote_port: int | None = None
    remote_request_id: str | None = None
    remote_prefill_cached_tokens: int | None = None


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = False
    stream_options: Json | None = None
    cache_salt: str | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    kv_transfer_params: TransferParams | None = None
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    bootstrap_room: int | None = None
    disagg_prefill_dp_rank: int | None = None

    def tokens(self, settings: EngineSettings) -> bytes:
        raise NotImplementedError

    def output_limit(self) -> int | None:
        return self.max_tokens


class CompletionBody(Body, kw_only=True):
    prompt: Texts
    logprobs: Annotated[int, msgspec.Meta(ge=0)] | None = None
    echo: bool | None = False

    def tokens(self, settings: EngineSettings) -> bytes:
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

    def tokens(self, settings: EngineSettings) -> bytes:
        options = {"effort": self.reasoning_effort} | (self.chat_template_kwargs or {})
        return _chat_tokens(settings, options, self.tools, self.messages)

    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class TokenizeBody(ChatBody, kw_only=True):
    messages: list[Message] = []
    prompt: str | None = None

    def tokens(self, settings: EngineSettings) -> bytes:
        if self.prompt is None and not self.messages:
            raise invalid("either `prompt` or `messages` is required")
        return super().tokens(settings) if self.prompt is None else tokenize(self.prompt)


class Thinking(msgspec.Struct):
    type: str
    budget_tokens: Annotated[int, msgspec.Meta(ge=1024)] | None = None


class CountTokensBody(Body, kw_only=True):
    messages: list[Message]
    system: str | list[Part] | None = None
    tools: list[Json] | None = None
    thinking: Thinking | None = None
    output_config: Json | None = None
    chat_template_kwargs: Json | None = None

    def tokens(self, settings: EngineSettings) -> bytes:
        options = {"effort": (self.output_config or {}).get("effort"), "thinking": self.thinking}
        head, rest = Message(role="system", content=self.system), self.messages
        if settings.dialect == "vllm":
            if isinstance(self.system, list):
                head = system_messages.without_billing_blocks(head)
            rest = list(map(system_messages.without_billing_blocks, rest))
        messages = [head, *rest]
        if settings.system_first and settings.dialect == "vllm":
            messages = system_messages.hoisted(messages, "")
        elif settings.system_first:
            messages = system_messages.folded(messages)
        options |= self.chat_template_kwargs or {}
        return _chat_tokens(settings, options, self.tools, messages)


class MessagesBody(CountTokensBody, kw_only=True):
    def __post_init__(self) -> None:
        if self.max_tokens is None or self.max_tokens < 1:
            raise ValueError("max_tokens is required and must be positive")
        if self.kv_transfer_params and self.kv_transfer_params.do_remote_decode:
            return  # a prefill leg makes one token, so its budget for thinking does not matter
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

    def tokens(self, settings: EngineSettings) -> bytes:
        options = {"effort": (self.reasoning or {}).get("effort")}
        messages = [Message(role="system", content=self.instructions), *self.items()]
        if settings.system_first and settings.dialect == "sglang":
            messages = system_messages.hoisted(messages, "\n\n")
        options |= self.chat_template_kwargs or {}
        return _chat_tokens(settings, options, self.tools, messages)

    def output_limit(self) -> int | None:
        return self.max_output_tokens


class EmbeddingBody(Body, kw_only=True):
    input: Texts
    encoding_format: str = "float"


def _chat_tokens(
    settings: EngineSettings, options: Json, tools: list[Json] | None, messages: list[Message]
) -> bytes:
    """Both engines turn a request on Messages or Responses into one for chat, and render that."""
    if settings.dialect == "vllm":
        messages = list(map(system_messages.without_billing_lines, messages))
        if settings.system_first and any(message.role == "developer" for message in messages):
            messages = system_messages.hoisted(messages, "\n\n")
    return tokenize(render(settings, options, tools, messages))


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
