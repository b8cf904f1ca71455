"""Reads a request's body, within the limits."""

import asyncio
from collections.abc import AsyncIterable

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from kvhome.errors import Refusal
from kvhome.prompt.body import MAX_BODY_BYTES
from kvhome.request.router import Router
from kvhome.scheduling.request import Request

# The largest body at 5 Mbit/s.
BODY_SECONDS = 120
TOO_LARGE = f"The body is over {MAX_BODY_BYTES // 2**20} MiB, once decompressed."
UNKNOWN_ENCODING = "The body may be compressed only with gzip or deflate."


async def read_body(http: web.Request, router: Router, request: Request) -> bytes:
    """Unlike `http.read`, this leaves no copy behind for as long as the stream lasts."""
    if (http.content_length or 0) > MAX_BODY_BYTES:
        raise Refusal(413, TOO_LARGE)
    try:
        return await collect(http.content.iter_any(), router, request)
    except (web.RequestPayloadError, HttpProcessingError):
        raise Refusal(400, "The body does not match its Content-Encoding or its length.") from None


async def collect(chunks: AsyncIterable[bytes], router: Router, request: Request) -> bytes:
    kept = []
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in chunks:
                if request.body_bytes + len(chunk) > MAX_BODY_BYTES:
                    raise Refusal(413, TOO_LARGE)
                router.scheduler.admission.hold(request, len(chunk))
                kept.append(chunk)
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
    return b"".join(kept)
