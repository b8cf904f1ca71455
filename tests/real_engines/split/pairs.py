"""A prefill engine and a decode engine: real vLLM on the CPU, joined by NIXL or by a shared pool.

NIXL's transport listens on every interface, so these run in a network namespace of their own.
"""

import asyncio
import secrets
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from typing import NamedTuple

import aiohttp

from harness.engines.install import is_installed
from harness.engines.servers import SYSTEM_FIRST_TEMPLATE, TOOLS_TEMPLATE
from harness.processes import free_port
from tests.real_engines.fleet import START_SECONDS, Engine, connector, running_fleet

ROLES = "prefill", "decode"
# A split prompt is computed in other steps than an unsplit one, and so rounds differently. In 32
# bits the difference is too small to change greedy output.
DTYPE = "float32"
NIXL_ENVIRONMENT = {
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
}


class Pair(NamedTuple):
    prefill: Engine
    decode: Engine


@asynccontextmanager
async def running_nixl_pair():
    """Their template renders tools and wants the system prompt first."""
    assert is_installed(), "first run: python -m harness.engines.install"
    key = secrets.token_hex(8)
    settings = {"dtype": DTYPE, "template": SYSTEM_FIRST_TEMPLATE}
    pair = Pair(*(Engine(key, role=role, **settings) for role in ROLES))
    transfer = connector("NixlConnector", {}) | {"kv_buffer_device": "cpu"}
    with ExitStack() as stack:
        async with asyncio.timeout(START_SECONDS), asyncio.TaskGroup() as starting:
            for engine in pair:
                environment = NIXL_ENVIRONMENT | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
                name = f"vllm-nixl-{engine.role}"
                starting.create_task(engine.start(stack, name, transfer, **environment))
        yield pair


@asynccontextmanager
async def running_pool_pair():
    """Their template renders tools and leaves a later system message in place."""
    async with running_fleet(ROLES, dtype=DTYPE, template=TOOLS_TEMPLATE) as nodes:
        yield Pair(*nodes)


@asynccontextmanager
async def sessions(engines, key):
    """An HTTP session for each engine."""
    async with AsyncExitStack() as stack:
        headers = {"authorization": f"Bearer {key}"}
        each = (aiohttp.ClientSession(engine.url, headers=headers) for engine in engines)
        yield [await stack.enter_async_context(session) for session in each]
