"""Reads a request's body from the gateway, within the limits of the traffic port."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from kvhome.admission import Ticket
from kvhome.edge.http_body import BODY_SECONDS, TOO_LARGE
from kvhome.edge.picker.gateway import Gateway
from kvhome.errors import Refusal
from kvhome.prompt.body import MAX_BODY_BYTES

# A millisecond or two of work, after which streams get their turn.
INFLATE_BYTES = 2**20
# Tells zlib to expect either a gzip or a zlib header.
EITHER_HEADER = zlib.MAX_WBITS | 32
MISMATCH = "The body does not match its Content-Encoding."


async def read_body(gateway: Gateway, ticket: Ticket) -> bytes:
    chunks, encoding = gateway.chunks("request"), gateway.headers.get("content-encoding", "")
    if encoding.lower() in ("gzip", "deflate"):
        chunks = _inflated(chunks)
    elif encoding.lower() not in ("", "identity"):
        raise Refusal(415, "The body may be compressed only with gzip or deflate.")
    kept = []
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in chunks:
                if ticket.body_bytes + len(chunk) > MAX_BODY_BYTES:
                    raise Refusal(413, TOO_LARGE)
                ticket.hold(len(chunk))
                kept.append(chunk)
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
    except zlib.error:
        raise Refusal(400, MISMATCH) from None
    return b"".join(kept)


async def _inflated(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(EITHER_HEADER)
    async for chunk in chunks:
        while inflated := inflater.decompress(chunk, INFLATE_BYTES):
            yield inflated
            chunk = inflater.unconsumed_tail
            await asyncio.sleep(0)
        if inflater.unused_data:
            raise Refusal(400, MISMATCH)
    if not inflater.eof:
        raise Refusal(400, MISMATCH)
