"""Each tiny model in turn, on real vLLM and on the simulated engine that should match it."""

from typing import NamedTuple

import pytest_asyncio

from harness.engines import tiny
from kvhome_workers.simulated.server import SimulatedEngine
from kvhome_workers.simulated.settings import EngineSettings

# A cache must take one prompt of the greatest length. This one is little more, so it fills soon.
ROOM_TOKENS = 64_000
MATCH_UNIT = 32
# By name: the model, vLLM's flags, and what the simulated engine is told beyond sizes.
SETUPS = {
    "dense": (tiny.DENSE, [], {}),
    "linear": (tiny.LINEAR, [], {"cache_kind": "linear"}),
    "linear_match_unit": (
        tiny.LINEAR,
        [f"--prefix-match-unit={MATCH_UNIT}"],
        {"cache_kind": "linear", "prefix_match_unit": MATCH_UNIT},
    ),
    "window": (tiny.WINDOW, [], {"cache_kind": "window", "state_layers": 5}),
}


class Pair(NamedTuple):
    name: str
    real: str
    simulated: str
    stated_tokens: int


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=SETUPS)
async def pair(request):
    model, flags, settings = SETUPS[request.param]
    async with tiny.tiny_engine(model, ROOM_TOKENS, *flags) as url:
        stated_tokens = int((await tiny.cache_labels(url))["kv_cache_size_tokens"])
        twin = EngineSettings(
            speed=10_000,
            block_size=model.block_size,
            cache_tokens=stated_tokens,
            max_model_len=tiny.MAX_MODEL_LEN,
            prefill_tokens_per_second=tiny.CHUNK_TOKENS / EngineSettings.chunk_seconds,
            **settings,
        )
        async with SimulatedEngine(twin) as simulated:
            yield Pair(request.param, url, simulated.url, stated_tokens)
