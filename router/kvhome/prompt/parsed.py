"""All that the router needs to know of a request body, found in one go."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

import msgspec

from kvhome.errors import Refusal
from kvhome.prompt.api import Api
from kvhome.prompt.body import BODIES, TOO_DEEP, ResponsesBody, decode
from kvhome.prompt.client_id import ClientId, check_ids, client_id
from kvhome.prompt.fingerprint import Chain, Fingerprint, Key, fingerprint
from kvhome.prompt.memo import Memo


class ParsedRequest(NamedTuple):
    prompt: Fingerprint
    client: ClientId
    streamed: bool
    # The engine may keep the response, for a later `previous_response_id`.
    stored: bool
    max_tokens: float | None
    # As the client sent it, before a tenant's salt is mixed in.
    cache_salt: str | None


def parse_request(
    api: Api,
    data: bytes,
    headers: Mapping[str, str],
    key: Key,
    session_headers: Sequence[str],
    memo: Memo[Chain] | None = None,
    max_steps: float = inf,
) -> ParsedRequest:
    check_ids(headers, session_headers)
    body = decode(data, BODIES[api])
    try:
        prompt = fingerprint(body, key, memo, max_steps)
    except RecursionError:
        raise Refusal(400, TOO_DEEP) from None
    limit = body.max_completion_tokens or body.max_output_tokens or body.max_tokens
    return ParsedRequest(
        prompt,
        client_id(headers, body, key, session_headers),
        streamed=bool(body.stream),
        stored=isinstance(body, ResponsesBody) and body.store is not False,
        max_tokens=min(limit, 2**31) if isinstance(limit, int | float) and limit > 0 else None,
        cache_salt=body.cache_salt,
    )


def tenant_salt(own_salt: str | None, key: Key) -> str:
    return key.within("salt", own_salt or "").state.hex()


def salted(data: bytes, own_salt: str | None, key: Key) -> bytes:
    """The body with a tenant's `cache_salt`, which engines mix into the hash of every block."""
    salt = tenant_salt(own_salt, key)
    if own_salt is None:
        # Last, since of two equal keys the last counts, and the client may have sent a null.
        end = data.rindex(b"}")
        comma = b"," if data.find(b'"', 0, end) >= 0 else b""
        return b"".join([memoryview(data)[:end], comma, b'"cache_salt":"%b"}' % salt.encode()])
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    return msgspec.json.encode({**fields, "cache_salt": salt})
