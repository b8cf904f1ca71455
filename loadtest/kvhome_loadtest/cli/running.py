"""What the commands share while load runs: signals, and a progress bar."""

import asyncio
import resource
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvhome_loadtest.live.player import Player

INTERRUPTED_STATUS = 130
REDRAW_SECONDS = 0.25


def run_interruptibly(work: Coroutine[Any, Any, None]) -> bool:
    """Returns whether it ran to its end. Signals cancel it once, so its clean-up is never cut."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports no limit, then refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def supervise() -> bool:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: task.cancelling() or task.cancel()
            )
        with suppress(asyncio.CancelledError):
            await task
        return not task.cancelled()

    return uvloop.run(supervise())


async def with_progress(
    playing: Coroutine[Any, Any, None],
    player: Player,
    label: str,
    requests: int | None,
    give_up: Callable[[], bool] = bool,
) -> None:
    """Awaits `playing`, unless `give_up` says to stop first. The bar goes to standard error."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    hidden = not console.is_terminal
    task = asyncio.create_task(playing)
    try:
        with Progress(*columns, console=console, auto_refresh=False, disable=hidden) as progress:
            bar = progress.add_task(label, total=requests)
            while not task.done() and not give_up():
                await asyncio.wait([task], timeout=REDRAW_SECONDS)
                progress.update(bar, completed=len(player.results), refresh=True)
    finally:
        task.cancel()
        await asyncio.wait([task])
    if not task.cancelled():
        task.result()
