"""Reads a request's body as it arrives, within the limits, on any edge that speaks HTTP."""

import asyncio
import zlib
from collections.abc import AsyncIterable, AsyncIterator

from kvhome.errors import Refusal
from kvhome.request.router import Router
from kvhome.scheduling.request import Request

# A millisecond or two of work, after which streams get their turn.
INFLATE_BYTES = 2**20
# Tells zlib to expect either a gzip or a zlib header.
EITHER_HEADER = zlib.MAX_WBITS | 32
MISMATCH = "The body does not match its Content-Encoding or its length."


async def read_body(chunks: AsyncIterable[bytes], router: Router, request: Request) -> bytes:
    admission, kept, sent_bytes = router.scheduler.admission, [], 0
    encoding, length = (request.headers.get(f"content-{x}", "") for x in ("encoding", "length"))
    if encoding.lower() not in ("", "identity", "gzip", "deflate"):
        raise Refusal(415, "The body may be compressed only with gzip or deflate.")
    if length.isascii() and length.isdecimal():
        admission.check_size(int(length[:20]))
    inflater = (
        zlib.decompressobj(EITHER_HEADER) if encoding.lower() in ("gzip", "deflate") else None
    )
    async with router.uploading(request):
        async for chunk in chunks:
            if inflater is None:
                router.hold(request, len(chunk))
                kept.append(chunk)
                continue
            # Compressed data can also be long and stand for nothing.
            admission.check_size(sent_bytes := sent_bytes + len(chunk))
            async for piece in _inflated(chunk, inflater):
                router.hold(request, len(piece))
                kept.append(piece)
    if inflater and not inflater.eof:
        raise Refusal(400, MISMATCH)
    return b"".join(kept)


async def _inflated(chunk: bytes, inflater: "zlib._Decompress") -> AsyncIterator[bytes]:
    try:
        while piece := inflater.decompress(chunk, INFLATE_BYTES):
            yield piece
            chunk = inflater.unconsumed_tail
            await asyncio.sleep(0)
    except zlib.error:
        raise Refusal(400, MISMATCH) from None
    if inflater.unused_data:
        raise Refusal(400, MISMATCH)
