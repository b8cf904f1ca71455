"""What every engine is asked, since it costs nothing: its health, its models and its metrics."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kvhome.discovery.ranks import settle_numbering
from kvhome.engines.client import EngineError, Engines
from kvhome.engines.dialect import Dialect, EngineMetrics
from kvhome.engines.metrics import parse_metrics
from kvhome.engines.models import about, dialect_of, list_models
from kvhome.engines.sglang import SGLANG
from kvhome.fleet.node import Node, Role
from kvhome.request.handoffs import HandoffName, rules_of
from kvhome.scheduling.placement.learning import MIN_MEASURABLE_TOKENS
from kvhome.tools.doctor.finding import Finding

ANSWER_SECONDS = 10
# The context length that is assumed of an engine that does not state one.
SMALL_CONTEXT_TOKENS = 2048
# A linear-attention model's blocks are worth dividing if they are larger than this.
HYBRID_BLOCK_TOKENS = 256
CACHING_ADVICE = "Give vLLM --enable-prefix-caching, or take --disable-radix-cache from SGLang."
BLOCK_SIZE_ADVICE = "Affinity works. Set a smaller {flag}, if the model allows one."
MATCH_UNIT_ADVICE = (
    "Affinity works. If the caches have room to spare, give vLLM --prefix-match-unit 32. "
    "They then hold about a third less."
)


@dataclass(eq=False)
class Engine:
    """An engine that answers, as it describes itself."""

    node: Node
    model: str
    context_tokens: int
    metrics: EngineMetrics
    dialect: Dialect
    # The one half of a turn that it was started for, if it cannot do the other.
    started_as: Role | None = None


async def meet(
    client: Engines, node: Node, has_key: bool, handoff: HandoffName | None
) -> Engine | Finding:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await client.read(f"{node.url}/health")
            node.models = await list_models(client, node.url)
    except (EngineError, TimeoutError) as error:
        if getattr(error, "status", None) in (401, 403):
            found = "it refuses the engine key" if has_key else "it wants a key"
            advice = "Set KVHOME_ENGINE_KEY to the engine's --api-key."
        else:
            found = str(error) or f"no answer in {ANSWER_SECONDS} s"
            advice = f"Check that an engine serves {node.url}, and that this machine can reach it."
        return Finding("engines", "fail", node.name, found, advice)
    model = next((id for id, each in node.models.items() if not each.get("parent")), "")
    if not model:
        return Finding("engines", "fail", node.name, "it lists no model", "See the engine's log.")

    metrics = EngineMetrics()
    with suppress(EngineError, TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS):
            metrics = parse_metrics(await client.read(f"{node.url}/metrics"))
    if unavailable := metrics.why_unavailable(rules_of(handoff)):
        found, _, advice = unavailable.partition(": ")
        return Finding(
            "engines",
            "fail",
            node.name,
            f"{found}, so it gets no requests",
            f"To use it, {advice}.",
        )
    node.cache.capacity.stated_tokens = metrics.cache_tokens
    node.max_tokens = metrics.context_tokens
    # Each rank has a cache of its own, so a prompt and its repeat must go to the same one.
    node.rank = min(metrics.ranks) if len(metrics.ranks) > 1 else None
    tokens, dialect = node.context_tokens(model), dialect_of(node.models[model])
    context_tokens = SMALL_CONTEXT_TOKENS if tokens == math.inf else int(tokens)
    engine = Engine(node, model, context_tokens, metrics, dialect, metrics.role)
    with suppress(TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS):
            node.version, node.bootstrap_port = await about(client, node.url, node.models)
            if dialect is SGLANG and not engine.started_as:
                engine.started_as = await _disaggregation_mode(client, node)
            node.answers_alone = not engine.started_as
            if not engine.started_as:  # since this may send a plain prompt
                await settle_numbering(client, [node])
    return engine


async def _disaggregation_mode(client: Engines, node: Node) -> Role | None:
    """SGLang states its role on its info page, even when its metrics are off."""
    with suppress(EngineError):
        info = await client.read_json(node.url + SGLANG.info_path, dict[str, object])
        if (mode := info.get("disaggregation_mode")) in (Role.PREFILL, Role.DECODE):
            return Role(mode)
    return None


def check_descriptions(engines: Sequence[Engine]) -> Iterator[Finding]:
    """Compares what the engines that serve one model say of themselves."""
    sizes = Counter(each.metrics.block_tokens for each in engines if each.metrics.block_tokens)
    longest = max(each.node.context_tokens(each.model) for each in engines)
    for engine in engines:
        name, size = engine.node.name, engine.metrics.block_tokens
        is_hybrid = engine.metrics.checkpoints_only
        flag = engine.dialect.block_size_flag
        if engine.node.context_tokens(engine.model) < longest < math.inf:
            found = f"it takes {engine.context_tokens:,} tokens, where others take {longest:,}"
            advice = "Sessions that outgrow it will move. Give it their context and enough cache."
            yield Finding("engines", "warn", name, found, advice)
        if not engine.metrics.ranks:
            found = "/metrics shows no load, so restarts and outside traffic go unseen"
            advice = "Take --disable-log-stats from vLLM, or give SGLang --enable-metrics."
            yield Finding("engines", "warn", name, found, advice)
        if engine.metrics.prefix_caching is False:
            yield Finding(
                "prefix-caching", "fail", name, "its metrics say it is off", CACHING_ADVICE
            )
        if size and size != (usual := sizes.most_common(1)[0][0]):
            found = f"blocks of {size:,} tokens, where others have {usual:,}"
            advice = f"Affinity works, but a pool may not share them. Set {flag} {usual}."
            yield Finding("block-size", "warn", name, found, advice)
        elif size and size > (HYBRID_BLOCK_TOKENS if is_hybrid else MIN_MEASURABLE_TOKENS):
            found = (
                f"only whole blocks of {size:,} tokens hit, so each turn computes the rest again"
            )
            advice = MATCH_UNIT_ADVICE if is_hybrid else BLOCK_SIZE_ADVICE.format(flag=flag)
            yield Finding("block-size", "warn", name, found, advice)
