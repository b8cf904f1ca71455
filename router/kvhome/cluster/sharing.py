"""Tells the other replicas what this one has under way, and what it has learned."""

import asyncio
from contextlib import suppress

from kvhome.placement.reporter import COUNTS_SECONDS, Reporter
from kvhome.placement.state import FleetState
from kvhome.plumbing import clock


async def share(state: FleetState) -> None:
    reporter, news = Reporter(state), asyncio.Event()
    state.load.on_news = news.set
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(COUNTS_SECONDS):
                await news.wait()
        news.clear()
        await asyncio.sleep(reporter.report(clock.now()))
