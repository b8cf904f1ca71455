"""Ways for an engine to misbehave: assign one to `engine.meddle`."""

import asyncio
import json

from aiohttp import web

TOKENS = {
    "/v1/chat/completions": b'data: {"choices":[{"index":0,"delta":{"content":"a"}}]}\n\n',
    "/v1/completions": b'data: {"choices":[{"index":0,"text":"a"}]}\n\n',
    "/v1/messages": b'event: content_block_delta\ndata: {"type":"content_block_delta","index":0,'
    b'"delta":{"type":"text_delta","text":"a"}}\n\n',
    "/v1/responses": b'event: response.output_text.delta\ndata: {"type":'
    b'"response.output_text.delta","delta":"a"}\n\n',
}
DONE = b"data: [DONE]\n\n"
# The least that passes for an answer on chat and completions.
ANSWER = {"choices": [{"index": 0, "finish_reason": "stop"}]}


def on_posts(handle):
    """Health checks and metrics stay green."""
    return lambda request, handler: (handle if request.method == "POST" else handler)(request)


async def begin_stream(request, tokens=0):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(tokens):
        await response.write(TOKENS[request.path])
    return response


def answers(status):
    async def handle(request):
        return web.json_response({"error": {"message": "from the engine"}}, status=status)

    return on_posts(handle)


# How SGLang says that its queue is full, after a stream has had its 200.
QUEUE_FULL = {
    "/v1/chat/completions": [{"error": {"message": "The request queue is full.", "code": 503}}],
    "/v1/completions": [{"error": {"message": "The request queue is full.", "code": 503}}],
    "/v1/messages": [
        {"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 0}}},
        {"type": "error", "error": {"type": "overloaded_error", "message": "Internal error"}},
        {"type": "message_stop"},
    ],
    "/v1/responses": [
        {"type": "response.created", "response": {"id": "r"}},
        {
            "type": "response.failed",
            "response": {
                "error": {"code": "server_error", "message": "The request queue is full."}
            },
        },
    ],
}


def streams(events_by_path):
    async def handle(request):
        response = await begin_stream(request)
        for event in events_by_path.get(request.path, ()):
            await response.write(b"data: %b\n\n" % json.dumps(event).encode())
            await asyncio.sleep(0.001)
        return response

    return on_posts(handle)


def edits(path, edit):
    """Changes the body of the engine's reply on one route."""

    async def meddle(request, handler):
        response = await handler(request)
        if request.path != path:
            return response
        return web.Response(body=edit(response.body), content_type=response.content_type)

    return meddle


def dies_after(tokens):
    """With None, before even its headers."""

    async def handle(request):
        if tokens is not None:
            await begin_stream(request, tokens)
        request.transport.close()
        await asyncio.Event().wait()

    return on_posts(handle)


class Holding:
    """Sends so many tokens, or with None not even headers, and then waits for `release`."""

    def __init__(self, tokens=None):
        self.open, self._tokens, self._released = 0, tokens, asyncio.Event()

    def release(self):
        self._released.set()

    async def __call__(self, request, handler):
        if request.method != "POST" or self._released.is_set():
            return await handler(request)
        self.open += 1
        try:
            response = None if self._tokens is None else await begin_stream(request, self._tokens)
            await self._released.wait()
        finally:
            self.open -= 1
        if response is None:
            return await handler(request)
        await response.write(DONE)
        return response
