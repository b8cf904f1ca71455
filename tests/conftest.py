import pytest
from hypothesis import settings

from tests.support.etcd import Member
from tests.support.fleet import Fleet

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
async def etcd():
    async with Member() as member:
        yield member


@pytest.fixture
async def fleet():
    async with Fleet() as fleet:
        yield fleet
