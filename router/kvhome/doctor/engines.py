"""What every engine is asked, since it costs nothing: its health, its models and its metrics."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from kvhome.doctor.finding import Finding
from kvhome.engines.client import EngineError, Engines
from kvhome.engines.metrics import parse_metrics
from kvhome.placement.learning import MIN_TELLING_TOKENS
from kvhome.placement.node import Node

ANSWER_SECONDS = 10
# Assumed of an engine that does not say.
SMALL_CONTEXT_TOKENS = 2048
BLOCK_SIZE = re.compile(rb'^vllm:cache_config_info\{.*\bblock_size="(\d{1,9})"', re.MULTILINE)

CACHING_ADVICE = "Give vLLM --enable-prefix-caching, or take --disable-radix-cache from SGLang."


class _Model(msgspec.Struct):
    id: str
    # An adapter has one.
    parent: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass
class Engine:
    """One that answers, as it describes itself."""

    node: Node
    model: str
    context_tokens: int
    has_metrics: bool = False
    block_tokens: int | None = None
    prefix_caching: bool | None = None


async def meet(client: Engines, node: Node, has_key: bool) -> Engine | Finding:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await client.read(f"{node.url}/health")
            listed: _Models = await client.read_json(f"{node.url}/v1/models", _Models)
    except (EngineError, TimeoutError) as error:
        if getattr(error, "status", None) in (401, 403):
            found = "it refuses the engine key" if has_key else "it wants a key"
            advice = "Set KVHOME_ENGINE_KEY to the engine's --api-key."
        else:
            found = str(error) or f"no answer in {ANSWER_SECONDS} s"
            advice = f"Check that an engine serves {node.url}, and that this machine can reach it."
        return Finding("engines", "fail", node.name, found, advice)
    if not (model := next((each for each in listed.data if not each.parent), None)):
        return Finding("engines", "fail", node.name, "it lists no model", "See the engine's log.")

    engine = Engine(node, model.id, model.max_model_len or SMALL_CONTEXT_TOKENS)
    with suppress(EngineError, TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS):
            _read_metrics(engine, await client.read(f"{node.url}/metrics"))
    return engine


def check_descriptions(engines: Sequence[Engine]) -> Iterator[Finding]:
    """Of the engines that serve one model."""
    sizes = Counter(each.block_tokens for each in engines if each.block_tokens)
    for engine in engines:
        name, size = engine.node.name, engine.block_tokens
        if not engine.has_metrics:
            found = "/metrics shows no load, so restarts and outside traffic go unseen"
            advice = "Take --disable-log-stats from vLLM, or give SGLang --enable-metrics."
            yield Finding("engines", "warn", name, found, advice)
        if engine.prefix_caching is False:
            yield Finding(
                "prefix-caching", "fail", name, "its metrics say it is off", CACHING_ADVICE
            )
        if size and size != (usual := sizes.most_common(1)[0][0]):
            found = f"blocks of {size:,} tokens, where others have {usual:,}"
            advice = f"Affinity works, but a pool may not share them. Set --block-size {usual}."
            yield Finding("block-size", "warn", name, found, advice)
        elif size and size > MIN_TELLING_TOKENS:
            found = (
                f"only whole blocks of {size:,} tokens hit, so each turn computes the rest again"
            )
            advice = "Affinity works. Set a smaller --block-size, if the model allows one."
            yield Finding("block-size", "warn", name, found, advice)


def _read_metrics(engine: Engine, text: bytes) -> None:
    scrape = parse_metrics(text)
    engine.has_metrics, engine.prefix_caching = bool(scrape.ranks), scrape.prefix_caching
    engine.block_tokens = int(found[1]) if (found := BLOCK_SIZE.search(text)) else None
    engine.node.cache_tokens = scrape.cache_tokens
    # Each rank has a cache of its own, so a prompt and its repeat must go to the same one.
    engine.node.rank = min(scrape.ranks) if len(scrape.ranks) > 1 else None
