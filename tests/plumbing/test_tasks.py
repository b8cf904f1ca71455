import asyncio
import time

import pytest

from kvhome.plumbing.tasks import fair_timeout


async def test_a_fair_timeout_ends_a_wait():
    with pytest.raises(TimeoutError):
        async with fair_timeout(0.2):
            await asyncio.Event().wait()


async def test_our_own_stall_does_not_use_up_a_fair_timeout():
    answer = asyncio.Event()
    async with fair_timeout(0.3):
        time.sleep(0.4)
        asyncio.get_running_loop().call_later(0.01, answer.set)
        assert await answer.wait()
