"""JSON logs, written by a thread of their own so that a slow reader of them stalls no request."""

import logging
import queue
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

import msgspec

from kvhome.insight.settled import Settled

log = logging.getLogger(__name__)

# Lines beyond these are dropped.
MAX_WAITING_LINES = 10_000
FACTS = ("request_id", "status", "tenant", "session", "node", "reason", "seconds")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        ours = record.name.startswith("kvhome")
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            # A library's arguments and exceptions can quote a request, so only its wording is kept.
            "message": record.getMessage() if ours else str(record.msg).partition("\n")[0],
        }
        line.update({name: value for name in FACTS if (value := getattr(record, name, None))})
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.extract_tb(error.__traceback__)
            line["error"] = type(error).__name__
            line["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
        return msgspec.json.encode(line).decode()


class _Dropping(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


@contextmanager
def json_logs(level: str) -> Iterator[None]:
    lines: queue.Queue[logging.LogRecord] = queue.Queue(MAX_WAITING_LINES)
    handler, writer = _Dropping(lines), QueueListener(lines, logging.StreamHandler())
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("kvhome", "kvhome_workers"):
        logging.getLogger(package).setLevel(level.upper())
    writer.start()
    try:
        yield
    finally:
        with suppress(queue.Full):
            writer.stop()


def log_turn(settled: Settled) -> None:
    decision = settled.decision
    facts = {
        "request_id": settled.request_id,
        "tenant": settled.tenant,
        "session": decision.session,
        "node": decision.node.name,
        "reason": decision.reason.value,
        "seconds": round(settled.ended_at - settled.started_at, 3),
    }
    log.info("turn failed" if settled.failed else "turn", extra=facts)
