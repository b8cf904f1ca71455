"""A prefill and a decode engine on the CPU, for each way of handing KV from one to the other.

Their transports listen on every interface, so these run in a network namespace of their own.
"""

import asyncio
import random
import secrets
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace

import aiohttp
import pytest

from harness.engines import nixl
from harness.engines.install import is_installed
from harness.engines.servers import SYSTEM_FIRST_TEMPLATE, TOOLS_TEMPLATE
from tests.real_engines.clients import WORDS
from tests.real_engines.endpoint import Endpoint
from tests.real_engines.fleet import MODEL, START_SECONDS, Engine, running_fleet
from tests.real_engines.sglang import engine as sglang

ROLES = "prefill", "decode"
# A split prompt is computed in other steps than an unsplit one, and so rounds differently. In 32
# bits the difference is too small to change greedy output.
DTYPE = "float32"
NAMED = {"model": MODEL}
# A request with this salt shares no block with the others, so its engine computes all of it.
UNSPLIT = {"cache_salt": "unsplit"}


@dataclass
class Pair:
    handoff: str
    prefill: Endpoint
    decode: Endpoint
    # An engine with no role, which computes its own prompts. vLLM's decode engine can be that too.
    whole: Endpoint

    @classmethod
    def of_vllm(cls, handoff, prefill, decode):
        return cls(handoff, prefill, decode, replace(decode, role=None))

    def __iter__(self):
        return iter((self.prefill, self.decode))


@asynccontextmanager
async def running_nixl_pair():
    """Their template renders tools and wants the system prompt first."""
    assert is_installed(), "first run: python -m harness.engines.install"
    key = secrets.token_hex(8)
    settings = {"dtype": DTYPE, "template": SYSTEM_FIRST_TEMPLATE}
    engines = [Engine(key, role=role, **settings) for role in ROLES]
    with ExitStack() as stack:
        async with asyncio.timeout(START_SECONDS), asyncio.TaskGroup() as starting:
            for engine in engines:
                name = f"vllm-nixl-{engine.role}"
                transfer = nixl.transfer(engine.role)
                starting.create_task(engine.start(stack, name, transfer, **nixl.environment()))
        yield Pair.of_vllm("nixl", *engines)


@asynccontextmanager
async def running_pool_pair():
    """Their template renders tools and leaves a later system message in place."""
    async with running_fleet(ROLES, dtype=DTYPE, template=TOOLS_TEMPLATE) as nodes:
        yield Pair.of_vllm("pool", *nodes)


@asynccontextmanager
async def running_sglang_pair():
    """Their template renders tools and wants the system prompt first."""
    engines = [sglang.Engine(role=role, template=SYSTEM_FIRST_TEMPLATE) for role in (*ROLES, None)]
    async with sglang.running(engines):
        yield Pair("sglang", *engines)


PAIRS = {"nixl": running_nixl_pair, "pool": running_pool_pair, "sglang": running_sglang_pair}


def on(*handoffs):
    """Runs a test on each of these pairs, which it gets as `pair`."""
    return pytest.mark.parametrize("pair", handoffs, indirect=True, scope="session")


def prompt(seed, words):
    return f"A list: {' '.join(random.Random(seed).choices(WORDS, k=words))}.\nTell a story of it:"


@asynccontextmanager
async def sessions(engines, key):
    """An HTTP session for each engine."""
    async with AsyncExitStack() as stack:
        headers = {"authorization": f"Bearer {key}"}
        each = (aiohttp.ClientSession(engine.url, headers=headers) for engine in engines)
        yield [await stack.enter_async_context(session) for session in each]
