"""Replies of /v1/completions and /v1/chat/completions."""

from kvhome_workers.simulated.wire.bodies import Body
from kvhome_workers.simulated.wire.errors import Json
from kvhome_workers.simulated.wire.reply import VLLM_VERSION, Reply, data_event, nulls

FINGERPRINT = {"system_fingerprint": f"vllm-{VLLM_VERSION}-simulated"}


class CompletionReply(Reply[Body]):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def whole(self) -> Json:
        choice = {"index": 0, **self._content(), "logprobs": None, **self._finish()}
        usage = self._usage() | {"completion_tokens_details": None}
        details = usage.setdefault("prompt_tokens_details", None)
        if details:
            details |= nulls("created_cache_tokens multimodal_tokens") | details
        return (
            self._envelope(self.whole_object, [choice | nulls("token_ids routed_experts")])
            | {"service_tier": None, **FINGERPRINT, "usage": usage}
            | {"kv_transfer_params": self.leg.transfer_params}
            | nulls("ec_transfer_params metrics")
        )

    def token(self, index: int) -> bytes:
        choice = {"index": 0, **self._delta(self.words[index]), "logprobs": None}
        choice |= {"finish_reason": None, "token_ids": None}
        chunk = self._envelope(self.chunk_object, [choice])
        if index == len(self.words) - 1:
            choice |= self._finish()
            chunk |= {} if self._streams_usage() else FINGERPRINT
        return data_event(chunk)

    def closing(self) -> bytes:
        last = self._envelope(self.chunk_object, []) | {"usage": self._usage()} | FINGERPRINT
        return (data_event(last) if self._streams_usage() else b"") + b"data: [DONE]\n\n"

    def _content(self) -> Json:
        return {"text": self.text} | nulls("prompt_logprobs prompt_token_ids")

    def _delta(self, word: str) -> Json:
        return {"text": word, "stop_reason": None, "prompt_token_ids": None}

    def _cache_details(self) -> Json:
        return {"cached_tokens": self.cached_tokens}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _finish(self) -> Json:
        return {"finish_reason": "length" if self.cut_short else "stop", "stop_reason": None}

    def _streams_usage(self) -> bool:
        return bool((self.body.stream_options or {}).get("include_usage"))

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self.job.prompt.tokens,
            "total_tokens": self.job.prompt.tokens + len(self.words),
            "completion_tokens": len(self.words),
        }
        if self.settings.report_cached:
            usage["prompt_tokens_details"] = self._cache_details()
        return usage


class ChatReply(CompletionReply):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def whole(self) -> Json:
        return super().whole() | nulls("prompt_logprobs prompt_token_ids prompt_text")

    def opening(self) -> bytes:
        delta = {"role": "assistant", "content": ""}
        choice = {"index": 0, "delta": delta} | nulls("logprobs finish_reason")
        chunk = self._envelope(self.chunk_object, [choice])
        return data_event(chunk | nulls("prompt_token_ids prompt_text"))

    def _content(self) -> Json:
        unused = nulls("refusal annotations audio function_call reasoning")
        return {"message": {"role": "assistant", "content": self.text} | unused}

    def _delta(self, word: str) -> Json:
        return {"delta": {"content": word}}

    def _cache_details(self) -> Json:
        return super()._cache_details() | {"created_cache_tokens": self.written_tokens}
