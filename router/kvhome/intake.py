"""Reads large bodies in another process. Parsing holds the GIL, so a thread would stall streams."""

import asyncio
import multiprocessing
import os
import resource
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import TypeVar

from kvhome.errors import Refusal

# About a million tokens, which take a few milliseconds here: less than copying them there.
INLINE_BYTES = 6 * 2**20
# Ample for the largest body of text, and too little for one of ten million tiny values.
READER_MEMORY_BYTES = 2**30

T = TypeVar("T")


class Intake:
    def __init__(self) -> None:
        # Started by the first large body.
        self._reader: ProcessPoolExecutor | None = None

    async def run(self, body_bytes: int, read: Callable[[], T]) -> T:
        """`read` and its result must be picklable."""
        if body_bytes <= INLINE_BYTES:
            return read()
        if self._reader is None:
            self._reader = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up)
        reader = self._reader
        try:
            return await asyncio.wrap_future(reader.submit(read))
        except MemoryError:
            raise Refusal(413, "The body holds too many separate values.") from None
        except BrokenExecutor:
            if reader is self._reader:
                self.close()
            raise Refusal(503, "The reader of large bodies was stopped. Try again.") from None

    def close(self) -> None:
        if self._reader:
            self._reader.shutdown(wait=False, cancel_futures=True)
            self._reader = None


def _set_up() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_DATA, (READER_MEMORY_BYTES, READER_MEMORY_BYTES))
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
