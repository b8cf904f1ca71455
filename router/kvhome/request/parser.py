"""Reads bodies: large ones in another process, since a thread would hold the GIL all the same."""

import asyncio
import multiprocessing
import os
import resource
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from typing import TypeVar

from kvhome.errors import Refusal
from kvhome.prompt.api import Api
from kvhome.prompt.body import Addressed, decode
from kvhome.prompt.fingerprint import Chain, Key
from kvhome.prompt.memo import Memo
from kvhome.prompt.parsed import ParsedRequest, parse_request

# About a million tokens, which take a few milliseconds here: less than copying them there.
INLINE_BYTES = 6 * 2**20
# Ample for the largest body of text, and too little for one of ten million tiny values.
READER_MEMORY_BYTES = 2**30

T = TypeVar("T")


class Parser:
    def __init__(self, session_headers: Sequence[str]) -> None:
        self._session_headers = [name.lower() for name in session_headers]
        self._memo: Memo[Chain] = Memo()
        # Started by the first large body.
        self._reader: ProcessPoolExecutor | None = None

    async def parse(
        self, api: Api, body: bytes, headers: dict[str, str], key: Key
    ) -> ParsedRequest:
        read = partial(parse_request, api, body, headers, key, self._session_headers)
        return read(self._memo) if len(body) <= INLINE_BYTES else await self._elsewhere(read)

    async def address(self, body: bytes) -> Addressed:
        """For a request with no prompt to remember."""
        read = partial(decode, body, Addressed)
        return read() if len(body) <= INLINE_BYTES else await self._elsewhere(read)

    async def _elsewhere(self, read: Callable[[], T]) -> T:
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
