"""The events of each API, of about vLLM's sizes."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.mock.conversation import MODEL

Json = dict[str, Any]
HEAD = {"id": f"cmpl-{'0' * 32}", "object": "chat.completion.chunk", "created": 1767225600}


class Format(NamedTuple):
    token: bytes
    # From the prompt's tokens, the cached ones and the output's.
    usage: Callable[[int, int, int], Json]
    ending: Callable[[Json], bytes]


def whole(usage: Json, text: str, hands_off: bool) -> bytes:
    where = {"remote_host": "127.0.0.1", "remote_block_ids": list(range(1000))}
    # One shape passes for an answer on every API.
    answer = {"choices": [{"text": text}], "content": [], "status": "completed"}
    fields = answer | {"usage": usage, "kv_transfer_params": where if hands_off else None}
    return _encode(HEAD | fields)


def _encode(value: Json) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _plain(**fields: Any) -> bytes:
    return _chunk(b"data: %b\n\n" % _encode(HEAD | {"model": MODEL} | fields))


def _typed(type: str, **fields: Any) -> bytes:
    return _chunk(b"event: %b\ndata: %b\n\n" % (type.encode(), _encode({"type": type} | fields)))


def _openai(**output: Any) -> Format:
    return Format(
        _plain(choices=[{"index": 0, **output, "logprobs": None, "finish_reason": None}]),
        lambda prompt, cached, output: {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
            "prompt_tokens_details": {"cached_tokens": cached},
        },
        lambda usage: _plain(choices=[], usage=usage) + _chunk(b"data: [DONE]\n\n") + _chunk(b""),
    )


FORMATS = {
    "/v1/chat/completions": _openai(delta={"content": " word"}),
    "/v1/completions": _openai(text=" word"),
    "/v1/messages": Format(
        _typed("content_block_delta", index=0, delta={"type": "text_delta", "text": " word"}),
        lambda prompt, cached, output: {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": output,
        },
        lambda usage: _typed("message_delta", usage=usage) + _typed("message_stop") + _chunk(b""),
    ),
    "/v1/responses": Format(
        _typed("response.output_text.delta", item_id=HEAD["id"], output_index=0, delta=" word"),
        lambda prompt, cached, output: {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": output,
        },
        lambda usage: _typed("response.completed", response={"usage": usage}) + _chunk(b""),
    ),
}
