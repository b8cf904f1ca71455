import pytest
import pytest_asyncio

from harness.engines.servers import bring_up_loopback
from tests.real_engines.replicas import running_replicas
from tests.real_engines.sglang.engine import Engine, running


@pytest.fixture(scope="session", autouse=True)
def namespace():
    bring_up_loopback()


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def nodes():
    """For its events, the first engine connects and the second binds."""
    async with running([Engine(), Engine(events_host="0.0.0.0")]) as engines:
        yield engines


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def replicas(nodes, etcd):
    async with running_replicas(nodes, etcd, "none") as replicas:
        yield replicas
