"""Appends turn records to a file, behind the turns, so that a slow disk holds nothing up."""

import asyncio
import errno
import logging
import os
import threading
from collections import deque
from pathlib import Path

import msgspec
from prometheus_client import Counter

from kvhome.errors import UserError
from kvhome.insight.record import TurnRecord

FLUSH_SECONDS = 0.5
# What may wait for a disk that has stalled: about 30 MB.
MAX_WAITING_TURNS = 50_000

log = logging.getLogger(__name__)


class TurnLog:
    def __init__(self, path: Path, dropped: Counter) -> None:
        self._path, self._dropped = path, dropped
        self._waiting: deque[bytes] = deque()
        # The last flush may start while a cancelled one is still writing.
        self._writing = threading.Lock()
        self._failing = False
        try:
            self._append(b"")
        except OSError as error:
            raise UserError(f"cannot write the turn log {path}: {error.strerror}") from None

    def add(self, turn: TurnRecord) -> None:
        if len(self._waiting) < MAX_WAITING_TURNS:
            self._waiting.append(msgspec.json.encode(turn) + b"\n")
        else:
            self._dropped.inc()

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(FLUSH_SECONDS)
                if self._waiting:
                    await asyncio.to_thread(self._flush)
        finally:
            await asyncio.to_thread(self._flush)

    def _flush(self) -> None:
        with self._writing:
            lines = [self._waiting.popleft() for _ in range(len(self._waiting))]
            try:
                self._append(b"".join(lines))
                self._failing = False
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):  # Nothing has been written yet.
                    self._waiting.extendleft(reversed(lines))
                    return
                self._dropped.inc(len(lines))
                if not self._failing:
                    log.warning("cannot write the turn log %s: %s", self._path, error.strerror)
                self._failing = True

    def _append(self, lines: bytes) -> None:
        """Opens the file each time, so that it can be rotated by renaming."""
        size = self._path.stat().st_size if self._path.is_file() else 0
        with self._path.open("a+b" if size else "ab") as file:
            # A crash or a full disk can leave half a line, which must not spoil the next.
            if size and os.pread(file.fileno(), 1, size - 1) not in (b"\n", b""):
                file.write(b"\n")
            file.write(lines)
