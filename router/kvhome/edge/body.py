"""Reads a request's body as it arrives, within the limits, on any edge that speaks HTTP."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterable, AsyncIterator
from typing import TypeAlias

from kvhome.errors import Refusal
from kvhome.request.router import Router
from kvhome.scheduling.request import Request

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A millisecond or two of work, after which streams get their turn.
INFLATE_BYTES = 2**20
# Tells zlib to expect either a gzip or a zlib header.
EITHER_HEADER = zlib.MAX_WBITS | 32
# HTTP allows zstd a window of 8 MiB, which bounds the memory that a frame's header can ask for.
ZSTD_WINDOW_BITS = 23
MISMATCH = "The body does not match its Content-Encoding or its length."

Inflater: TypeAlias = "zlib._Decompress | zstd.ZstdDecompressor"


async def read_body(chunks: AsyncIterable[bytes], router: Router, request: Request) -> bytes:
    admission, kept, sent_bytes = router.scheduler.admission, [], 0
    inflater = inflater_for(request.headers.get("content-encoding", "").lower())
    length = request.headers.get("content-length", "")
    if length.isascii() and length.isdecimal():
        admission.check_size(int(length[:20]))
    async with router.uploading(request):
        async for chunk in chunks:
            if inflater is None:
                router.hold(request, len(chunk))
                kept.append(chunk)
                continue
            # Compressed data can also be long and stand for nothing.
            admission.check_size(sent_bytes := sent_bytes + len(chunk))
            async for piece in inflated(chunk, inflater):
                router.hold(request, len(piece))
                kept.append(piece)
    if inflater and not inflater.eof:
        raise Refusal(400, MISMATCH)
    return b"".join(kept)


def inflater_for(encoding: str) -> "Inflater | None":
    if encoding in ("gzip", "deflate"):
        return zlib.decompressobj(EITHER_HEADER)
    if encoding == "zstd":
        window = zstd.DecompressionParameter.window_log_max
        return zstd.ZstdDecompressor(options={window: ZSTD_WINDOW_BITS})
    if encoding not in ("", "identity"):
        raise Refusal(415, "The body may be compressed only with gzip, deflate or zstd.")
    return None


async def inflated(chunk: bytes, inflater: "Inflater") -> AsyncIterator[bytes]:
    if inflater.eof:
        raise Refusal(400, MISMATCH)
    try:
        while not inflater.eof and (piece := inflater.decompress(chunk, INFLATE_BYTES)):
            yield piece
            chunk = getattr(inflater, "unconsumed_tail", b"")  # zstd keeps it by itself
            await asyncio.sleep(0)
    except (zlib.error, zstd.ZstdError):
        raise Refusal(400, MISMATCH) from None
    if inflater.unused_data:
        raise Refusal(400, MISMATCH)
