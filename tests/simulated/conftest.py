from contextlib import AsyncExitStack

import aiohttp
import pytest

from kvhome_workers.simulated.server import SimulatedEngine
from kvhome_workers.simulated.settings import EngineSettings


@pytest.fixture
async def start():
    """Starts an engine, and returns a client for it."""
    async with AsyncExitStack() as stack:

        async def start(pool=None, **settings):
            engine = SimulatedEngine(EngineSettings(**{"speed": 1000} | settings), pool)
            await stack.enter_async_context(engine)
            session = aiohttp.ClientSession(engine.url, connector=aiohttp.TCPConnector(limit=0))
            return Client(engine, await stack.enter_async_context(session))

        yield start


class Client:
    def __init__(self, engine, http):
        self.engine, self.http = engine, http

    async def post(self, path, headers=None, **body):
        response = await self.http.post(path, json=body, headers=headers)
        assert response.ok, await response.text()
        return await response.json()

    async def get(self, path):
        return await (await self.http.get(path)).json()

    async def cached(self, prompt, headers=None, **body):
        reply = await self.post("/v1/completions", headers, prompt=prompt, max_tokens=1, **body)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
