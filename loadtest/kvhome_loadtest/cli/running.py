"""What the commands share while load runs: signals, and a progress bar."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvhome.plumbing.open_files import raise_open_files_limit
from kvhome_loadtest.live.player import Player

INTERRUPTED_STATUS = 130  # Shells give this status to a command that Ctrl-C ended.
REDRAW_SECONDS = 0.25


def run_interruptibly(work: Coroutine[Any, Any, None]) -> bool:
    """Runs `work`, and returns whether it ran to its end.

    Only the first signal cancels `work`, so that a second one cannot interrupt its clean-up.
    """
    with suppress(ValueError):  # macOS may refuse a limit that it reports as allowed.
        raise_open_files_limit()

    async def supervise() -> bool:
        task = asyncio.create_task(work)

        def cancel_once() -> None:
            if not task.cancelling():
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, cancel_once)
        with suppress(asyncio.CancelledError):
            await task
        return not task.cancelled()

    return uvloop.run(supervise())


async def with_progress(
    playing: Coroutine[Any, Any, None],
    player: Player,
    label: str,
    requests: int | None,
    give_up: Callable[[], bool] = lambda: False,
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
