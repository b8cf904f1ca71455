"""SGLang's dialect."""

import re

from kvhome.engines.dialect import Dialect, EngineMetrics, Samples, total


def _read_metrics(samples: Samples, metrics: EngineMetrics) -> None:
    metrics.cached_tokens = total(samples, "cached_tokens_total")
    for _, value in samples["max_total_num_tokens"]:
        # Unlike vLLM, it starts even if its cache is too small for the context that it lists.
        metrics.cache_tokens = metrics.context_tokens = int(value) or None
    for _, value in samples["page_size"]:
        metrics.block_tokens = int(value) or None
    for labels, _ in samples["num_running_reqs"] + samples["max_total_num_tokens"]:
        if (role := labels.get("engine_type")) in ("prefill", "decode"):
            metrics.unavailable = f"it does {role} only: start it without --disaggregation-mode"


SGLANG = Dialect(
    name="sglang",
    running_metric="num_running_reqs",
    waiting_metric="num_queue_reqs",
    rank_label="dp_rank",
    other_metrics=("cached_tokens_total", "max_total_num_tokens", "page_size"),
    read_metrics=_read_metrics,
    # A stream has its 200 by then, and on Responses the error event has no telling code.
    says_busy=re.compile(rb'"overloaded_error"|queue is full|waiting timeout|higher priority req'),
    says_too_long=re.compile(rb"(model's|maximum) (context|allowed) length|prompt is too long"),
)
