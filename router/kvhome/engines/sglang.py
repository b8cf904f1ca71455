"""SGLang's dialect."""

import re

from kvhome.engines.dialect import Dialect, EngineMetrics, Samples, total
from kvhome.fleet.habits import Habits
from kvhome.fleet.node import Role
from kvhome.prompt.api import Api


def _read_metrics(samples: Samples, metrics: EngineMetrics) -> None:
    metrics.cached_tokens = total(samples, "cached_tokens_total")
    for _, value in samples["max_total_num_tokens"]:
        # Unlike vLLM, it starts even if its cache is too small for the context that it lists.
        metrics.cache_tokens = metrics.context_tokens = int(value) or None
    for _, value in samples["hicache_host_total_tokens"]:
        metrics.host_cache_tokens = int(value) or None
    metrics.rank_count_at = "/server_info", ("dp_size", "attn_dp_size")
    for _, value in samples["page_size"]:
        metrics.block_tokens = int(value) or None
    for labels, _ in samples["num_running_reqs"] + samples["max_total_num_tokens"]:
        if (role := labels.get("engine_type")) in ("prefill", "decode"):
            metrics.role = Role(role)


SGLANG = Dialect(
    name="sglang",
    running_metric="num_running_reqs",
    waiting_metric="num_queue_reqs",
    rank_label="dp_rank",
    other_metrics=(
        *("cached_tokens_total", "page_size"),
        *("max_total_num_tokens", "hicache_host_total_tokens"),
    ),
    read_metrics=_read_metrics,
    # A stream has its 200 by then. Responses gives no telling code, and unstreamed gives a 400.
    says_busy=re.compile(
        rb'"overloaded_error"|queue is full|waiting timeout|higher priority request'
        rb'|\{"error": ?\{"message": ?"503: '
    ),
    says_too_long=re.compile(rb"(model's|maximum) (context|allowed) length|prompt is too long"),
    failed_finishes=("abort", "server_interrupted"),
    refused_fields=(
        *("bootstrap_host", "bootstrap_port", "bootstrap_room"),
        *("routed_dp_rank", "disagg_prefill_dp_rank", "session_params", "lora_path"),
        *("custom_logit_processor", "custom_params", "input_ids"),
        *("embed_overrides", "query_embed_overrides", "item_embed_overrides"),
    ),
    refused_on_responses=("request_id",),
    # It aborts every request whose `rid` begins like that of one whose client has left.
    removed_fields=("rid", "priority", "session_id", "custom_labels"),
    control_headers=("x-override-", "x-sgl-", "x-sglang-", "x-custom-labels", "x-body-compressed"),
    info_path="/server_info",
    block_size_flag="--page-size",
    # Responses counts cached tokens without any flag.
    habits=Habits(
        counted_together=(Api.CHAT, Api.COMPLETIONS, Api.MESSAGES), renders_billing_line=True
    ),
    # This is how a failed hand-off looks on Responses.
    says_failed=re.compile(rb'\{"error": ?\{"message": ?"500: Decode transfer failed'),
    kv_sharing_settings=(
        *("hicache_storage_backend", "enable_lmcache", "enable_flexkv"),
        "enable_unified_cache_external_linker",
    ),
    # Under its `id` alone, the base model answers. On Responses it does under any name.
    adapter_name="{parent}:{id}",
)
