"""Sends a chat request and times the stream, without parsing its events."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from yarl import URL

HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
)


class Timed(NamedTuple):
    first_token_seconds: float
    longest_gap_seconds: float
    # Whether the engine had served the conversation before.
    warm: bool


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def turn(self, body: bytes, events: int) -> Timed:
        """Raises unless the whole reply arrives, so that no router gains by failing."""
        sent = perf_counter()
        self.writer.writelines([HEAD % len(body), body])
        head = await self.reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise ConnectionError(head.decode())
        chunks, longest_gap = [await read_chunk(self.reader)], 0.0
        first = last = perf_counter()
        while chunks[-1]:
            chunks.append(await read_chunk(self.reader))
            now = perf_counter()
            longest_gap, last = max(longest_gap, now - last), now
        stream = b"".join(chunks)
        if stream.count(b" word") != events or not stream.endswith(b"[DONE]\n\n"):
            raise ConnectionError(f"the reply is not whole: it ends {stream[-200:]!r}")
        return Timed(first - sent, longest_gap, b'"cached_tokens":0}' not in stream)


async def read_chunk(reader: asyncio.StreamReader) -> bytes:
    size = int(await reader.readuntil(b"\r\n"), 16)
    return (await reader.readexactly(size + 2))[:-2]


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Connection]:
    reader, writer = await asyncio.open_connection(URL(url).host, URL(url).port)
    with closing(writer):
        yield Connection(reader, writer)
