from contextlib import AsyncExitStack

import pytest

from harness.processes import until
from kvhome.plumbing.tasks import in_background
from kvhome_workers.agent import stream
from tests.agent.publisher import Publisher, stored

LOST = "events were lost, and the engine could not replay them"


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


async def follow(stack, publisher):
    """The list of the blocks and the losses heard, and the task that fills it."""
    heard = []

    def hear(events):
        heard.extend(name for event in events for name in event.hashes)

    run = stream.Stream(publisher.source, "http://127.0.0.1:1", hear, heard.append).run()
    task = await stack.enter_async_context(in_background(run))
    await publisher.subscribed()
    return heard, task


@pytest.mark.parametrize("binds", [False, True])
async def test_batches_from_before_and_gaps_are_replayed_in_order_and_once(stack, binds):
    publisher = await stack.enter_async_context(Publisher(binds=binds))
    await publisher.send(stored([0]), lost=True)
    heard, _ = await follow(stack, publisher)
    await until(lambda: heard)
    await publisher.send_again(0)
    for name in range(1, 6):
        await publisher.send(stored([name]), lost=name in (2, 3))
    await until(lambda: 5 in heard)
    assert heard == [0, 1, 2, 3, 4, 5]


async def test_lost_last_batch_is_asked_for_after_a_silence(stack, monkeypatch):
    monkeypatch.setattr(stream, "QUIET_SECONDS", 0.05)
    publisher = await stack.enter_async_context(Publisher())
    heard, _ = await follow(stack, publisher)
    await publisher.send(stored([0]))
    await until(lambda: heard)
    await publisher.send(stored([1]), lost=True)
    await until(lambda: heard == [0, 1])


async def test_replay_that_drops_replies_is_asked_again(stack):
    publisher = await stack.enter_async_context(Publisher())
    for name in range(5):
        await publisher.send(stored([name]), lost=True)
    publisher.dropped_in_replay = {2, 3}
    heard, _ = await follow(stack, publisher)
    await until(lambda: 4 in heard)
    assert heard == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("replay", [False, True])
async def test_gap_that_cannot_be_replayed_is_a_loss(stack, replay):
    publisher = await stack.enter_async_context(Publisher(replay=replay))
    heard, _ = await follow(stack, publisher)
    await publisher.send(stored([0]))
    publisher.number += 1
    await publisher.send(stored([2]))
    await until(lambda: 2 in heard)
    assert heard == [0, LOST, 2]


async def test_unreadable_batch_is_a_loss_and_the_next_is_read(stack):
    publisher = await stack.enter_async_context(Publisher())
    heard, _ = await follow(stack, publisher)
    await publisher.send(payload=b"something else")
    await publisher.send(stored([1]))
    await until(lambda: 1 in heard)
    assert heard == ["the engine sent events in an unknown format", 1]


async def test_numbers_that_begin_again_mean_a_restart(stack):
    publisher = await stack.enter_async_context(Publisher())
    heard, task = await follow(stack, publisher)
    await publisher.send(stored([0]))
    await until(lambda: heard)
    publisher.number = 0
    await publisher.send(stored([1]))
    with pytest.raises(stream.Restarted):
        await task
