"""What an engine says about itself: health, models and metrics."""

import time
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import Metric, generate_latest

from kvhome_workers.simulated.model import EngineModel
from kvhome_workers.simulated.rank import Rank
from kvhome_workers.simulated.settings import EngineSettings
from kvhome_workers.simulated.wire.errors import Json, json_response
from kvhome_workers.simulated.wire.reply import VLLM_VERSION

PERMISSION = {
    "id": "modelperm-simulated",
    "object": "model_permission",
    "allow_create_engine": False,
    "allow_sampling": True,
    "allow_logprobs": True,
    "allow_search_indices": False,
    "allow_view": True,
    "allow_fine_tuning": False,
    "organization": "*",
    "group": None,
    "is_blocking": False,
}


class Status:
    def __init__(self, settings: EngineSettings, ranks: list[Rank]) -> None:
        self._settings = settings
        self._ranks = ranks
        self._started_at = time.time()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/version", self._version),
            web.get("/v1/models", self._models),
            web.get("/metrics", self._metrics),
            web.post("/reset_prefix_cache", self._reset),
        ]

    def collect(self) -> list[Metric]:
        start = Metric("process_start_time_seconds", "When the engine started.", "gauge")
        start.add_sample(start.name, {}, self._started_at)
        families = {start.name: start}
        for index, rank in enumerate(self._ranks):
            rank.tick()
            for name, labels, value in _samples(rank.model):
                family = f"vllm:{name.removesuffix('_total')}"
                kind = "counter" if name.endswith("_total") else "gauge"
                metric = families.setdefault(family, Metric(family, "Simulated.", kind))
                model = {} if name.endswith("_info") else {"model_name": self._settings.model[0]}
                metric.add_sample(f"vllm:{name}", {"engine": str(index)} | model | labels, value)
        return list(families.values())

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, _: web.Request) -> web.Response:
        return json_response({"version": VLLM_VERSION})

    async def _models(self, _: web.Request) -> web.Response:
        settings = self._settings
        cards = [self._card(name, settings.model_path, None) for name in settings.model]
        cards += [self._card(name, f"/loras/{name}", settings.model[0]) for name in settings.lora]
        return json_response({"object": "list", "data": cards})

    async def _metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self), headers=headers)

    async def _reset(self, _: web.Request) -> web.Response:
        """As in vLLM, it fails while a request holds blocks."""
        for rank in self._ranks:
            rank.tick()
        caches = [rank.model.storage.cache for rank in self._ranks]
        if success := not any(cache.pinned_blocks for cache in caches):
            for cache in caches:
                cache.clear()
        return json_response({"success": success})

    def _card(self, name: str, root: str, parent: str | None) -> Json:
        created = int(time.time())
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "vllm",
            "root": root,
            "parent": parent,
            "max_model_len": None if parent else self._settings.context_tokens,
            "permission": [PERMISSION | {"created": created}],
        }


def _samples(model: EngineModel) -> Iterator[tuple[str, dict[str, str], float]]:
    counters, cache, block_size = model.counters, model.storage.cache, model.settings.block_size
    yield "num_requests_running", {}, model.running_requests
    yield "num_requests_waiting", {}, model.waiting_requests
    yield "kv_cache_usage_perc", {}, cache.pinned_blocks / cache.capacity_blocks
    yield "prefix_cache_queries_total", {}, counters.prompt_tokens
    yield "prefix_cache_hits_total", {}, counters.local_tokens
    yield "external_prefix_cache_hits_total", {}, counters.pool_tokens
    yield "prompt_tokens_total", {}, counters.prompt_tokens
    yield "prompt_tokens_cached_total", {}, counters.local_tokens + counters.pool_tokens
    yield "prompt_tokens_by_source_total", {"source": "local_compute"}, counters.computed_tokens
    yield "prompt_tokens_by_source_total", {"source": "local_cache_hit"}, counters.local_tokens
    yield "prompt_tokens_by_source_total", {"source": "external_kv_transfer"}, counters.pool_tokens
    yield "generation_tokens_total", {}, counters.generated_tokens
    yield "request_success_total", {"finished_reason": "length"}, counters.finished_requests
    yield "request_success_total", {"finished_reason": "abort"}, counters.aborted_requests
    config = {
        "block_size": str(block_size),
        "enable_prefix_caching": "True",
        "kv_cache_size_tokens": str(cache.capacity_blocks * block_size),
        "num_gpu_blocks": str(cache.capacity_blocks),
    }
    yield "cache_config_info", config, 1
