"""What keeps a stream's connection open through a long wait in the queue.

An early 200 would lose the status and the node's headers, and SDKs do not retry an error inside a
stream. So nothing is sent until proxies are about to drop the connection.
"""

import msgspec

from kvhome.prompt.api import Api
from kvhome.scheduling.request import Request

# Proxies and load balancers drop a connection that has been idle for 60 s.
SILENT_SECONDS = 50
KEEP_ALIVE_SECONDS = 10
PING = b'event: ping\ndata: {"type": "ping"}\n\n'
COMMENT = b": keep-alive\n\n"


def event_for(request: Request) -> bytes:
    """A comment suits any client's parser, but some clients give up unless they see an event."""
    if request.path == Api.CHAT.path:
        return _empty_chunk(request)
    # Only Messages has a ping, and on Responses OpenAI's SDK fails on one. But Codex skips events
    # that it does not know, and hangs up after 300 s of mere comments.
    is_codex = "codex" in request.headers.get("user-agent", "").lower()
    if request.path == Api.MESSAGES.path or (request.path == Api.RESPONSES.path and is_codex):
        return PING
    return COMMENT


def _empty_chunk(request: Request) -> bytes:
    """LangChain hangs up after 120 s without a chunk."""
    chunk = {
        "id": f"chatcmpl-{request.id}",
        "object": "chat.completion.chunk",
        "created": int(request.arrived_at),
        "model": request.edited.asked_model or "",
        "choices": [{"index": 0, "delta": {}, "finish_reason": None}],
    }
    return b"data: %b\n\n" % msgspec.json.encode(chunk)
