"""An engine's KV events, found and read by the worker agent's own code."""

from contextlib import AsyncExitStack, asynccontextmanager

from kvhome.engines.client import Engines
from kvhome.plumbing.tasks import in_background
from kvhome_workers.agent.sources import discover
from kvhome_workers.agent.stream import Stream


@asynccontextmanager
async def following(engine, replay=True):
    """Yields a growing list of events for each rank. A replay begins at the engine's start."""
    async with AsyncExitStack() as stack:
        client, heard, losses = Engines(engine.key), [], []
        stack.push_async_callback(client.close)
        for source in await discover(client, engine.url):
            heard.append([])
            source = source if replay else source._replace(replay_endpoint=None)
            stream = Stream(source, engine.url, heard[-1].extend, losses.append)
            await stack.enter_async_context(in_background(stream.run()))
        yield heard
    assert not (replay and losses)
