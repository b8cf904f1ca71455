"""The process that reads heavy bodies. A thread would hold the GIL, and stall streams as well."""

import asyncio
import gc
import multiprocessing
import os
import resource
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from kvhome.errors import Refusal
from kvhome.prompt.fingerprint import Key
from kvhome.prompt.limits import check_values

# Ample for the largest body that the limits allow.
MEMORY_BYTES = 2**30
# Parsed JSON has no cycles. By default the collector would walk a large body many times over.
COLLECTION_THRESHOLD = 100_000

T = TypeVar("T")


class ParserProcess:
    """Reads one body at a time. Tenants take turns, so a body waits for one of each other's."""

    def __init__(self) -> None:
        # Started by the first heavy body.
        self._executor: ProcessPoolExecutor | None = None
        self._busy = asyncio.Lock()
        # Only the body that holds its tenant's lock may wait for `_busy`.
        self._tenant_locks: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()

    async def run(self, read: Callable[[], T], body: bytes, tenant: Key) -> T:
        """Calls `read` in the process, unless `body` holds too many values."""
        async with self._tenant_locks.setdefault(tenant, asyncio.Lock()):
            await self._busy.acquire()
            # The process stays busy if the client leaves, so the lock is held until it is done.
            reading = asyncio.create_task(self._run(read, body))
            reading.add_done_callback(lambda _: self._busy.release())
            return await asyncio.shield(reading)

    async def _run(self, read: Callable[[], T], body: bytes) -> T:
        if self._executor is None:
            self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up)
        try:
            return await asyncio.wrap_future(self._executor.submit(_checked, read, body))
        except MemoryError:
            raise Refusal(413, "The body takes too much memory to read.") from None
        except BrokenExecutor:
            self.close()
            raise Refusal(503, "The reader of large bodies was stopped. Try again.") from None

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(wait=False, cancel_futures=True)
            self._executor = None


def _checked(read: Callable[[], T], body: bytes) -> T:
    check_values(body)
    return read()


def _set_up() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    gc.set_threshold(COLLECTION_THRESHOLD)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
