import asyncio
import time

import pytest

from kvhome.plumbing.tasks import expire, fair_timeout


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


@pytest.mark.parametrize(
    ("interruptions", "cancelled", "raised"),
    [
        (1, False, TimeoutError),
        (2, False, TimeoutError),
        (0, True, asyncio.CancelledError),
        (1, True, asyncio.CancelledError),
    ],
)
async def test_an_interruption_is_a_timeout_and_hides_no_cancellation(
    interruptions, cancelled, raised
):
    timeout = asyncio.timeout(None)

    async def wait():
        async with timeout:
            await asyncio.Event().wait()

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    for _ in range(interruptions):
        expire(timeout)
    if cancelled:
        task.cancel()
    with pytest.raises(raised):
        await task
