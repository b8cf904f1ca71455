"""JSON logs, written by a thread of their own so that a slow reader of them stalls no request."""

import logging
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from operator import itemgetter

import msgspec

# While stderr takes nothing, this many of the newest lines are kept: a few megabytes.
MAX_WAITING_LINES = 10_000
# Soon enough for someone who follows the log.
WRITE_SECONDS = 0.5
# How long a stalled stderr may hold up the exit.
LAST_WRITE_SECONDS = 2


def json_line(record: logging.LogRecord) -> bytes:
    ours = record.name.startswith("kvhome")
    line: dict[str, object] = {
        "time": datetime.fromtimestamp(record.created, UTC),
        "level": record.levelname.lower(),
        # A library's arguments and exceptions can quote a request, so only its wording is kept.
        "message": record.getMessage() if ours else str(record.msg).partition("\n")[0],
    }
    line.update(filter(itemgetter(1), getattr(record, "facts", {}).items()))  # those with a value
    if record.exc_info and (error := record.exc_info[1]):
        frames = traceback.extract_tb(error.__traceback__)
        line["error"] = type(error).__name__
        line["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
    return msgspec.json.encode(line) + b"\n"


class _Batching(logging.Handler):
    """Waking the thread for each line, as a `QueueListener` does, costs more than the line."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[bytes] = deque(maxlen=MAX_WAITING_LINES)
        self.stopping = threading.Event()

    def handle(self, record: logging.LogRecord) -> bool:
        """With no lock, which a deque does not need."""
        try:
            self._lines.append(json_line(record))
        except Exception:
            self.handleError(record)
        return True

    def write_until_stopped(self) -> None:
        stopped, unwritten = False, b""
        while not stopped:
            stopped = self.stopping.wait(WRITE_SECONDS)
            if not (unwritten := _write(unwritten)):
                lines = [self._lines.popleft() for _ in range(len(self._lines))]
                unwritten = _write(b"".join(lines))


def _write(text: bytes) -> bytes:
    """Returns what stderr did not take, as on a full disk, to be tried again later."""
    with suppress(OSError):
        while text:  # not through sys.stderr, whose lock would hold up the exit
            text = text[os.write(sys.stderr.fileno(), text) :]
    return text


@contextmanager
def json_logs(level: str) -> Iterator[None]:
    handler = _Batching()
    # No line says where it was made, and finding that out costs more than the rest of it.
    logging._srcfile, logging.logThreads, logging.logProcesses = None, False, False
    logging.logMultiprocessing = False
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("kvhome", "kvhome_workers"):
        logging.getLogger(package).setLevel(level.upper())
    writer = threading.Thread(target=handler.write_until_stopped, daemon=True)
    writer.start()
    try:
        yield
    finally:
        handler.stopping.set()
        writer.join(LAST_WRITE_SECONDS)
