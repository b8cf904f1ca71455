import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import pytest_asyncio

from harness.engines.servers import SYSTEM_FIRST_TEMPLATE, bring_up_loopback
from tests.real_engines.replicas import running_replicas
from tests.real_engines.sglang.engine import Engine
from tests.real_engines.split.pairs import ROLES, Pair


@pytest.fixture(scope="session", autouse=True)
def namespace():
    bring_up_loopback()


@asynccontextmanager
async def running(engines):
    async with AsyncExitStack() as stack:
        async with asyncio.TaskGroup() as starting:
            for engine in engines:
                starting.create_task(stack.enter_async_context(engine))
        yield engines


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def nodes():
    """For its events, the first engine connects and the second binds."""
    async with running([Engine(), Engine(events_host="0.0.0.0")]) as engines:
        yield engines


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def sglang_pair():
    """A prefill and a decode engine, whose template wants the system prompt first."""
    pair = Pair(*(Engine(role=role, template=SYSTEM_FIRST_TEMPLATE) for role in ROLES))
    async with running(pair):
        yield pair


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def replicas(nodes, etcd):
    async with running_replicas(nodes, etcd, "none") as replicas:
        yield replicas
