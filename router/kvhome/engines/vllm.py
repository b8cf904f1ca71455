"""vLLM's dialect."""

import re

from kvhome.engines.dialect import Dialect, EngineMetrics, Samples, total
from kvhome.fleet.habits import Habits

CACHED = "prompt_tokens_cached_total"
# Older versions count the hits in the cache and in the pool apart.
HITS = "prefix_cache_hits_total", "external_prefix_cache_hits_total"
# Every engine has this counter, but it rises only in one that has a KV connector.
CONNECTOR_QUERIES = "external_prefix_cache_queries_total"


def _read_metrics(samples: Samples, metrics: EngineMetrics) -> None:
    metrics.cached_tokens = total(samples, CACHED) or sum(total(samples, name) for name in HITS)
    if samples[CONNECTOR_QUERIES]:
        metrics.connector_tokens = total(samples, CONNECTOR_QUERIES)
    for labels, _ in samples["cache_config_info"]:
        size = _sizes(labels)
        by_blocks = size.get("num_gpu_blocks", 0) * size.get("block_size", 0)
        metrics.cache_tokens = size.get("kv_cache_size_tokens") or by_blocks or None
        metrics.block_tokens = size.get("prefix_match_unit") or size.get("block_size")
        metrics.checkpoints_only = labels.get("mamba_cache_mode") == "align"
        metrics.prefix_caching = labels.get("enable_prefix_caching") != "False"
    for labels, _ in samples["kv_offload_config_info"]:
        metrics.host_cache_tokens = _sizes(labels).get("cpu_kv_cache_size_tokens") or None
    # A sleeping engine passes /health, and takes requests that it never answers.
    for labels, value in samples["engine_sleep_state"]:
        if labels.get("sleep_state") == "awake" and not value:
            metrics.unavailable = "it is asleep: send it POST /wake_up"


def _sizes(labels: dict[str, str]) -> dict[str, int]:
    return {key: int(text) for key, text in labels.items() if re.fullmatch("[0-9]{1,12}", text)}


VLLM = Dialect(
    name="vllm",
    running_metric="num_requests_running",
    waiting_metric="num_requests_waiting",
    rank_label="engine",
    other_metrics=(
        *(CACHED, *HITS, CONNECTOR_QUERIES),
        *("cache_config_info", "kv_offload_config_info", "engine_sleep_state"),
    ),
    read_metrics=_read_metrics,
    says_busy=re.compile(rb"try again later or on a different instance"),
    says_too_long=re.compile(rb"maximum (context|model) length"),
    # It aborts requests when it is paused or put to sleep.
    failed_finishes=("abort", "error"),
    refused_fields=(
        *("kv_transfer_params", "ec_transfer_params", "vllm_xargs", "data_parallel_rank"),
        *("prompt_embeds", "previous_input_messages"),
    ),
    # There it becomes the response's id, which may be somebody else's.
    refused_on_responses=("request_id",),
    # `session_id` would take the place of our tag in its KV events. With `stream_interval`, the
    # events of a stream that is cut would no longer tell how many tokens it had.
    removed_fields=("priority", "session_id", "request_id", "stream_interval"),
    control_headers=("x-vllm-",),
    info_path="/version",
    block_size_flag="--block-size",
    # Older releases leave a zero out.
    habits=Habits(states_zero=True, renders_billing_line=False),
)
