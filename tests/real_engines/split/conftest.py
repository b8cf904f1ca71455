import pytest
import pytest_asyncio

from harness.engines.servers import bring_up_loopback
from tests.real_engines.split.pairs import running_nixl_pair, running_pool_pair


@pytest.fixture(scope="session", autouse=True)
def namespace():
    bring_up_loopback()


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def nixl_pair():
    async with running_nixl_pair() as pair:
        yield pair


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def pool_pair():
    async with running_pool_pair() as pair:
        yield pair
