"""Reads a log of requests: `{path, headers, body}` or a bare body on each line."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from kvhome.errors import Refusal, UserError
from kvhome.insight.names import printable
from kvhome.insight.request_log import Logged
from kvhome.plumbing.json_file import read_records
from kvhome.prompt.api import Api
from kvhome.prompt.body import BODIES, Json
from kvhome.prompt.parts import split

# Gateways put their own prefixes before these.
ENDINGS = {api.path.removeprefix("/v1"): api for api in Api}


class _Envelope(msgspec.Struct):
    body: Json | str | None = None
    path: str | None = None
    url: str | None = None
    headers: Json | list[tuple[str, Any]] | None = None


def read_requests(path: Path) -> Iterator[Logged]:
    """Lines for other routes, such as counting tokens, are left out with a note."""
    others = []
    for number, where, value, _ in read_records(path):
        try:
            request = _request(number, value)
        except (ValueError, Refusal, RecursionError) as error:
            raise UserError(f"{where}: {printable(str(error))}") from None
        if request:
            yield request
        else:
            others.append(number)
    if others:
        note = f"left out {len(others)} for other routes, the first on line {others[0]}"
        print(f"kvhome: {note}", file=sys.stderr)


def _request(number: int, value: Any) -> Logged | None:
    wrapped = isinstance(value, dict) and not value.keys().isdisjoint(("body", "path", "url"))
    envelope = msgspec.convert(value if wrapped else {"body": _object(value)}, _Envelope)
    target = (envelope.path or envelope.url or "").partition("?")[0].rstrip("/")
    api = next((api for ending, api in ENDINGS.items() if target.endswith(ending)), None)
    if target and (api is None or not envelope.body):
        return None
    fields = _object(json.loads(envelope.body) if isinstance(envelope.body, str) else envelope.body)
    try:
        data = msgspec.json.encode({"model": ""} | fields)
    except UnicodeEncodeError:
        raise ValueError("its text is not valid Unicode; save the file as UTF-8") from None
    body = msgspec.json.decode(data, type=BODIES[api or _api_of(fields)])
    split(body)  # which refuses what it cannot read, and here the line is known
    headers = {name.lower(): _text(value) for name, value in dict(envelope.headers or {}).items()}
    return Logged(number, headers, body)


def _object(value: Any) -> Json:
    if not isinstance(value, dict):
        raise ValueError("a request must be a JSON object")
    return value


def _api_of(body: Json) -> Api:
    """A Messages body without `system` reads just as a chat body does."""
    for field, api in (
        ("messages", Api.MESSAGES),
        ("input", Api.RESPONSES),
        ("prompt", Api.COMPLETIONS),
    ):
        if field in body:
            return api
    raise ValueError("not a request: it has no `body`, `messages`, `input` or `prompt`")


def _text(header: Any) -> str:
    """Some loggers write each header as a list of its values."""
    value = header[0] if isinstance(header, list) and header else header
    return "" if value is None else str(value).encode(errors="replace").decode().strip()
