"""Long work on the admin port shares the event loop with the streams that the router serves."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

# How long it may hold the loop, give or take one item, before streams get their turn.
SLICE_SECONDS = 0.003

T = TypeVar("T")


async def paced(items: Iterable[T]) -> list[T]:
    """`list(items)`, for items that take work to make."""
    made: list[T] = []
    await pace(items, made.append)
    return made


async def pace(items: Iterable[T], use: Callable[[T], object]) -> None:
    """Others run before it starts and after it ends too, so that slices never join up."""
    await asyncio.sleep(0)
    pause_at = time.monotonic() + SLICE_SECONDS
    for item in items:
        use(item)
        if time.monotonic() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.monotonic() + SLICE_SECONDS
    await asyncio.sleep(0)
