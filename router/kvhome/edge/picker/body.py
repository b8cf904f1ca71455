"""Reads a request's body from the gateway, within the limits of the traffic port."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from kvhome.edge.http_body import UNKNOWN_ENCODING, collect
from kvhome.edge.picker.gateway import Gateway
from kvhome.errors import Refusal
from kvhome.request.router import Router
from kvhome.scheduling.request import Request

# A millisecond or two of work, after which streams get their turn.
INFLATE_BYTES = 2**20
# Tells zlib to expect either a gzip or a zlib header.
EITHER_HEADER = zlib.MAX_WBITS | 32
MISMATCH = "The body does not match its Content-Encoding."


async def read_body(gateway: Gateway, router: Router, request: Request) -> bytes:
    chunks, encoding = gateway.chunks("request"), gateway.headers.get("content-encoding", "")
    if encoding.lower() in ("gzip", "deflate"):
        chunks = _inflated(chunks)
    elif encoding.lower() not in ("", "identity"):
        raise Refusal(415, UNKNOWN_ENCODING)
    try:
        return await collect(chunks, router, request)
    except zlib.error:
        raise Refusal(400, MISMATCH) from None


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
