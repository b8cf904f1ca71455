"""Answers every chat request at once with paced events in vLLM's format, without parsing it."""

import asyncio
import json
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import uvloop

from benchmarks.mock.conversation import MODEL
from harness.processes import Process, free_port

LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
TAG = re.compile(rb"task-[0-9a-f]{16}")
BYTES_PER_TOKEN = 4
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
PAGE = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
PAGES = {
    b"/health": {},
    b"/version": {"version": "0.32.0"},
    b"/v1/models": {"object": "list", "data": [{"id": MODEL, "owned_by": "vllm"}]},
}


class Pace(NamedTuple):
    events: int
    gap_seconds: float


@asynccontextmanager
async def mock_engines(count: int, pace: Pace) -> AsyncIterator[list[str]]:
    """Their URLs. They share one process, apart from the client's."""
    ports = [free_port() for _ in range(count)]
    with Process(sys.executable, "-m", __name__, *pace, *ports) as process:
        await process.listening(ports[-1])
        yield [f"http://127.0.0.1:{port}" for port in ports]


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(**fields: Any) -> bytes:
    head = {"id": f"chatcmpl-{'0' * 32}", "object": "chat.completion.chunk", "created": 1767225600}
    event = json.dumps(head | {"model": MODEL} | fields, separators=(",", ":"))
    return _chunk(f"data: {event}\n\n".encode())


def _token(finish_reason: str | None) -> bytes:
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None}
    return _event(choices=[choice | {"finish_reason": finish_reason}])


TOKEN, LAST_TOKEN, DONE = _token(None), _token("stop"), _chunk(b"data: [DONE]\n\n") + _chunk(b"")


class _Engine:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        # By conversation, the tokens of its last prompt here: all the cache that there is.
        self._held: dict[bytes, int] = {}

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while not (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"PRI"):  # HTTP/2
                length, path = LENGTH.search(head), head.split(b" ", 2)[1]
                body = await reader.readexactly(int(length[1]) if length else 0)
                if path == b"/v1/chat/completions":
                    await self._stream(body, writer)
                else:
                    page = json.dumps(PAGES.get(path, {})).encode()
                    status = b"200 OK" if path in PAGES else b"404 Not Found"
                    writer.write(PAGE % (status, len(page), page))
        writer.close()

    async def _stream(self, body: bytes, writer: asyncio.StreamWriter) -> None:
        writer.write(STREAM)
        for token in [TOKEN] * (self._pace.events - 1) + [LAST_TOKEN]:
            writer.write(token)
            await asyncio.sleep(self._pace.gap_seconds)
            if writer.is_closing():
                raise ConnectionResetError
        writer.write(_event(choices=[], usage=self._usage(body)) + DONE)

    def _usage(self, body: bytes) -> dict[str, Any]:
        tag, tokens = next(TAG.finditer(body))[0], len(body) // BYTES_PER_TOKEN
        cached, self._held[tag] = self._held.get(tag, 0), tokens
        return {
            "prompt_tokens": tokens,
            "total_tokens": tokens + self._pace.events,
            "completion_tokens": self._pace.events,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


async def _serve(pace: Pace, ports: list[str]) -> None:
    for port in ports:
        serve = _Engine(pace).serve
        await asyncio.start_server(serve, "127.0.0.1", port, limit=2**23, backlog=4096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(Pace(int(sys.argv[1]), float(sys.argv[2])), sys.argv[3:]))
