"""Lets the watchdog time a reply that comes by way of a gateway."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvhome.engines.connections import EngineError


class Progress:
    def __init__(self, limit: asyncio.Timeout) -> None:
        self.chunks_received = 0
        # It is the gateway that we wait for, and not the engine.
        self.paused = False
        self.error: EngineError | None = None
        self._limit = limit

    def fail(self, error: EngineError) -> None:
        if self.error is None:
            self.error = error
            self._limit.reschedule(0)


@asynccontextmanager
async def tracked() -> AsyncIterator[Progress]:
    """The block ends with the error that its `Progress` is failed with."""
    try:
        async with asyncio.timeout(None) as limit:
            yield (progress := Progress(limit))
    except TimeoutError as timeout:
        raise progress.error or timeout from None
