"""The few lines that matter in an engine's /metrics. Parsing all 70 KB would cost far more."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

RANK = re.compile(rb'[{,](?:engine|dp_rank)="(\d+)"')
LABEL = re.compile(rb'(\w+)="([^"]*)"')


@dataclass
class RankLoad:
    running: int = 0
    waiting: int = 0


@dataclass
class Scrape:
    ranks: defaultdict[int, RankLoad] = field(default_factory=lambda: defaultdict(RankLoad))
    # SGLang, and vLLM with several API servers, do not say.
    started_at: float = 0.0
    prompt_tokens: float = 0.0
    # Of one rank.
    cache_tokens: int | None = None
    prefix_caching: bool | None = None


def parse_metrics(text: bytes) -> Scrape:
    scrape, text = Scrape(), b"\n" + text
    vllm = b"\nvllm:" in text
    running, waiting, prompt_tokens = (
        (b"vllm:num_requests_running", b"vllm:num_requests_waiting", b"vllm:prompt_tokens_total")
        if vllm
        else (b"sglang:num_running_reqs", b"sglang:num_queue_reqs", b"sglang:prompt_tokens_total")
    )
    # SGLang can repeat a rank's figure for each tensor-parallel process, hence max and not sum.
    for labels, value in _samples(text, running):
        load = scrape.ranks[_rank(labels)]
        load.running = max(load.running, int(value))
    for labels, value in _samples(text, waiting):
        load = scrape.ranks[_rank(labels)]
        load.waiting = max(load.waiting, int(value))
    scrape.prompt_tokens = sum(value for _, value in _samples(text, prompt_tokens))
    for _, value in _samples(text, b"process_start_time_seconds"):
        scrape.started_at = value
    if not vllm:
        for _, value in _samples(text, b"sglang:max_total_num_tokens"):
            scrape.cache_tokens = int(value) or None
        return scrape
    for labels, _ in _samples(text, b"vllm:cache_config_info"):
        config = dict(LABEL.findall(labels))
        blocks, block_tokens = config.get(b"num_gpu_blocks", b""), config.get(b"block_size", b"")
        if (tokens := config.get(b"kv_cache_size_tokens", b"")).isdigit():
            scrape.cache_tokens = int(tokens)
        elif blocks.isdigit() and block_tokens.isdigit():
            scrape.cache_tokens = int(blocks) * int(block_tokens)
        scrape.prefix_caching = config.get(b"enable_prefix_caching") != b"False"
    return scrape


def _samples(text: bytes, name: bytes) -> Iterator[tuple[bytes, float]]:
    pattern = b"\n" + name + rb"(\{.*\})? (\d{1,18}(?:\.\d+)?(?:[eE]\+?\d\d?)?)"
    return ((labels, float(value)) for labels, value in re.findall(pattern, text))


def _rank(labels: bytes) -> int:
    return int(found[1]) if (found := RANK.search(labels)) else 0
