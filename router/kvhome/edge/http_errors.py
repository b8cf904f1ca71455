"""The router's own errors, in the shape that each API's SDK expects."""

from collections.abc import Mapping

import msgspec

from kvhome.errors import Full, Refusal
from kvhome.prompt.api import Api

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(path: str, refusal: Refusal) -> dict[str, object]:
    otherwise = "invalid_request_error" if refusal.status < 500 else "api_error"
    error = {"type": ERROR_TYPES.get(refusal.status, otherwise), "message": refusal.message}
    if path.startswith(Api.MESSAGES.path):
        return {"type": "error", "error": error}
    return {"error": error | {"param": None, "code": refusal.status}}


def error_event(path: str, refusal: Refusal, events: int = 0) -> bytes:
    """For a stream that has had so many events. It first ends any event that was cut short."""
    body, message = error_body(path, refusal), refusal.message
    if path == Api.MESSAGES.path and isinstance(refusal, Full):
        body["error"] = {"type": "overloaded_error", "message": message}
    if path != Api.RESPONSES.path:
        return b"\n\n" + _event(body)
    # The SDKs raise on the first event, and Codex shows the second. It retries a `server_error`,
    # but neither an `invalid_prompt` nor a `server_is_overloaded`.
    code = "invalid_prompt" if refusal.status == 400 else "server_error"
    error = {"code": code, "message": message}
    # The API puts an error's fields in the event itself, and clients also look for them in `error`.
    inner = error | {"type": code, "param": None}
    first = inner | {"type": "error", "sequence_number": events, "error": inner}
    response = {"object": "response", "status": "failed", "error": error, "output": []}
    second = {"type": "response.failed", "sequence_number": events + 1, "response": response}
    return b"\n\n" + _event(first) + _event(second)


def _event(data: Mapping[str, object]) -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return b"%bdata: %b\n\n" % (name.encode(), msgspec.json.encode(data))
