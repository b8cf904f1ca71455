"""Replies of /v1/messages."""

from kvhome_workers.simulated.wire.bodies import Body
from kvhome_workers.simulated.wire.errors import Json
from kvhome_workers.simulated.wire.reply import Reply, named_event, nulls


class MessagesReply(Reply[Body]):
    id_prefix = "chatcmpl-"

    def whole(self) -> Json:
        message = self._message([{"type": "text", "text": self.text}])
        if self.leg.transfer_params:
            message["kv_transfer_params"] = self.leg.transfer_params
        return message | {"stop_reason": self._stop_reason(), "usage": self._usage()}

    def opening(self) -> bytes:
        message = self._message([]) | self._first_fields()
        block = {"type": "text", "text": ""}
        events: list[Json] = [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "content_block": block, "index": 0},
        ]
        return b"".join(map(named_event, events))

    def token(self, index: int) -> bytes:
        delta = {"type": "text_delta", "text": self.words[index]}
        return named_event({"type": "content_block_delta", "delta": delta, "index": 0})

    def closing(self) -> bytes:
        events: list[Json] = [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta"} | self._last_fields(),
            {"type": "message_stop"},
        ]
        return b"".join(map(named_event, events))

    def _first_fields(self) -> Json:
        usage = {"input_tokens": self.job.prompt.tokens, "output_tokens": 0}
        return nulls("stop_reason stop_sequence") | {"usage": usage}

    def _last_fields(self) -> Json:
        delta = {"stop_reason": self._stop_reason(), "stop_sequence": None}
        return {"delta": delta, "usage": self._usage()}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self.model,
        }

    def _stop_reason(self) -> str:
        return "max_tokens" if self.cut_short else "end_turn"

    def _usage(self) -> Json:
        """The three kinds of input add up to the prompt."""
        usage = {"input_tokens": self.job.prompt.tokens, "output_tokens": len(self.words)}
        if self.settings.report_cached:
            usage["input_tokens"] -= self.written_tokens + self.cached_tokens
            usage["cache_creation_input_tokens"] = self.written_tokens
            usage["cache_read_input_tokens"] = self.cached_tokens
        return usage
