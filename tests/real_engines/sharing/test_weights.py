"""On real vLLM with LMCache, no model is served from another's KV. kvhome has its default flags."""

import asyncio
import random
import secrets
import subprocess
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
import pytest

from harness.engines.install import BIN, MODEL_DIR
from harness.processes import until
from tests.real_engines.clients import WORDS
from tests.real_engines.fleet import CHUNK_TOKENS, MODEL, START_SECONDS, Node
from tests.real_engines.replicas import has_measured, serving

ADAPTER = "tuned"
POOLED_TOKENS = 2 * CHUNK_TOKENS


class Answer(NamedTuple):
    text: str
    cached_tokens: int


def prompt(seed):
    """Nearly all of it is in whole chunks, so the answer rests on KV that a pool can hold."""
    words = " ".join(random.Random(seed).choices(WORDS, k=POOLED_TOKENS))
    return f"{words}.\nA story about these:"


async def greedy(door, model, text, **fields):
    body = {"model": model, "prompt": text, "max_tokens": 24, "temperature": 0} | fields
    headers = {"authorization": f"Bearer {door.key}"}
    url = f"{door.url}/v1/completions"
    async with aiohttp.request("POST", url, json=body, headers=headers) as response:
        reply = await response.json()
    assert response.status == 200, reply
    cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Answer(reply["choices"][0]["text"], cached_tokens)


async def uncached(node, model, text):
    return await greedy(node, model, text, cache_salt=secrets.token_hex())


async def leave_in_pool(node, door, model, text):
    await greedy(door, model, text)
    await until(node.has_shared_its_chunks)


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    script = Path(__file__).with_name("make_variants.py")
    subprocess.run([BIN / "python", script, MODEL_DIR, folder], check=True)
    return folder


@pytest.fixture
def node(variants, tmp_path):
    (tmp_path / "pool").mkdir()
    lora = "--enable-lora", "--max-lora-rank=8", f"--lora-modules={ADAPTER}={variants / 'adapter'}"
    folders = {"shared_dir": str(tmp_path / "pool"), "model_dir": tmp_path / "model"}
    # The rounding of bfloat16 is the noise that must not split the same weights.
    return Node(secrets.token_hex(8), dtype="bfloat16", more_flags=lora, **folders)


@asynccontextmanager
async def running(node, weights):
    """The engine and its LMCache server are new. The model's path and the pool's files are not."""
    node.model_dir.unlink(missing_ok=True)
    node.model_dir.symlink_to(weights)
    with ExitStack() as stack:
        async with asyncio.timeout(START_SECONDS):
            await node.start_with_pool(stack, "weights")
        yield


@pytest.mark.timeout(3 * START_SECONDS)
async def test_greedy_text_equals_the_uncached_text(node, variants):
    """One test, since each start of the engine takes minutes."""
    async with serving([node], [], {}, 1) as [router]:
        async with running(node, MODEL_DIR):
            await is_up(router)
            for seed, (first, second) in enumerate([(MODEL, ADAPTER), (ADAPTER, MODEL)]):
                await leave_in_pool(node, router, first, prompt(seed))
                expected = await uncached(node, second, prompt(seed))
                assert await greedy(router, second, prompt(seed)) == expected
                assert (await greedy(router, second, prompt(seed))).cached_tokens >= POOLED_TOKENS

            # Without kvhome the fault is there, so the checks above can fail.
            await leave_in_pool(node, node, MODEL, prompt(0))
            assert (await greedy(node, ADAPTER, prompt(0))).cached_tokens == POOLED_TOKENS

            for seed in ("same", "new"):
                await leave_in_pool(node, router, MODEL, prompt(seed))
            old_answer = await uncached(node, MODEL, prompt("new"))

        async with running(node, variants / "retrained"):
            await is_up(router)
            expected = await uncached(node, MODEL, prompt("new"))
            assert await greedy(router, MODEL, prompt("new")) == expected != old_answer
            assert (await greedy(node, MODEL, prompt(0))).cached_tokens == POOLED_TOKENS

    # A new router, and the first weights again.
    async with running(node, MODEL_DIR), serving([node], [], {}, 1) as [router]:
        await has_measured(router, [node])  # Until then its requests are cold, to be safe.
        assert (await greedy(router, MODEL, prompt("same"))).cached_tokens == POOLED_TOKENS


async def is_up(router):
    async def state():
        async with aiohttp.request("GET", f"{router.admin_url}/api/v1/nodes") as response:
            return (await response.json())["nodes"][0]["state"] == "up"

    await until(state)
