"""What the engine's metrics say of its work and of when it started."""

import re
from collections import defaultdict
from typing import NamedTuple, Self

SAMPLE = re.compile(
    rb"^(?:vllm:|sglang:)?(process_start_time_seconds|num_requests_running|num_running_reqs"
    rb"|(?:prompt_tokens|generation_tokens|cached_tokens|prompt_tokens_cached"
    rb"|prefix_cache_hits|external_prefix_cache_hits)_total)"
    rb"(?:\{.*\})? (\d+(?:\.\d+)?(?:e[+-]?\d+)?)$",
    re.MULTILINE,
)


class Reading(NamedTuple):
    """Summed over the ranks. 0 for whatever the engine does not say."""

    started_at: float = 0
    # Prompt tokens that were computed, and so were in no cache or pool.
    prefill_tokens: float = 0
    output_tokens: float = 0
    running_requests: float = 0

    @classmethod
    def parse(cls, metrics: bytes) -> Self:
        total: defaultdict[str, float] = defaultdict(float)
        for name, value in SAMPLE.findall(metrics):
            total[name.decode().removesuffix("_total")] += float(value)
        hits = total["prefix_cache_hits"] + total["external_prefix_cache_hits"]  # older vLLM
        cached = total.get("prompt_tokens_cached", total["cached_tokens"] or hits)
        return cls(
            total["process_start_time_seconds"],
            total["prompt_tokens"] - cached,
            total["generation_tokens"],
            total["num_requests_running"] + total["num_running_reqs"],
        )

    def is_later_process(self, earlier: "Reading") -> bool:
        if self.started_at and earlier.started_at:
            return self.started_at != earlier.started_at
        return self.output_tokens < earlier.output_tokens
