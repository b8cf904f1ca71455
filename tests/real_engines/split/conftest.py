import pytest
import pytest_asyncio

from harness.engines.servers import bring_up_loopback
from tests.real_engines.split.pairs import PAIRS


@pytest.fixture(scope="session", autouse=True)
def namespace():
    bring_up_loopback()


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def pair(request):
    async with PAIRS[request.param]() as pair:
        yield pair


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """One pair runs at a time, and starts once. A test that kills an engine is its pair's last."""

    def place(item):
        handoff = item.callspec.params["pair"] if "pair" in item.fixturenames else ""
        return handoff, item.name.startswith("test_killing_")

    items.sort(key=place)
