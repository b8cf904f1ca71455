"""Running loops side by side."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, cast

TICK_SECONDS = 0.1


async def race(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs them until one ends, and ends as it did. None outlives the call."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


@asynccontextmanager
async def fair_timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but time that this process spent stalled is not held against others."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(seconds_left: float) -> None:
        nonlocal timer
        if seconds_left > 0:
            timer = loop.call_later(TICK_SECONDS, tick, seconds_left - TICK_SECONDS)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(TICK_SECONDS, tick, seconds - TICK_SECONDS)
        try:
            yield
        finally:
            timer.cancel()


class Interruptible:
    """A block that another task can end with `TimeoutError`, at a third of a timeout's cost."""

    def __enter__(self) -> Self:
        self._task, self._interrupted = cast("asyncio.Task[Any]", asyncio.current_task()), False
        self._cancellations = self._task.cancelling()
        return self

    def interrupt(self) -> None:
        if not self._interrupted:
            self._interrupted = True
            self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        only_ours = self._interrupted and self._task.uncancel() <= self._cancellations
        if only_ours and kind is asyncio.CancelledError:
            raise TimeoutError


async def set_within(event: asyncio.Event, seconds: float | None) -> bool:
    """Waits for it that long at most, and clears it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


class Loops:
    """Background loops, none of which should end."""

    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, loop: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(loop))

    async def beside(self, work: Coroutine[Any, Any, object]) -> None:
        """Awaits the work, unless a loop fails first."""
        await race(work, self._first_failure())

    async def stop(self) -> None:
        for task in reversed(self._tasks):
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _first_failure(self) -> None:
        done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()


@asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[asyncio.Task[None]]:
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
