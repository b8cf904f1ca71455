import pytest
import pytest_asyncio

from harness.etcd import Member
from tests.real_engines.fleet import running_fleet


def pytest_itemcollected(item):
    # Starting the engines takes minutes, and has a limit of its own.
    if not item.get_closest_marker("timeout"):
        item.add_marker(pytest.mark.timeout(300, func_only=True))


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def nodes():
    async with running_fleet() as nodes:
        yield nodes


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def etcd():
    async with Member() as member:
        yield member
