"""All that the router needs to know of a request body, found in one go."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from kvhome.errors import Refusal
from kvhome.prompt.api import Api
from kvhome.prompt.body import (
    BODIES,
    NO_CONTROLS,
    TOO_DEEP,
    Addressed,
    ControlFields,
    ResponsesBody,
    decode,
)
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
    fields_to_remove: tuple[str, ...] = ()


class ParsedAddress(NamedTuple):
    """Of a request with no prompt to remember."""

    model: str | None
    cache_salt: str | None
    fields_to_remove: tuple[str, ...]


def parse_request(
    api: Api,
    data: bytes,
    headers: Mapping[str, str],
    key: Key,
    session_headers: Sequence[str],
    memo: Memo[Chain] | None = None,
    max_steps: float = inf,
    controls: ControlFields = NO_CONTROLS,
) -> ParsedRequest:
    check_ids(headers, session_headers)
    body = decode(data, BODIES[api], controls)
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
        fields_to_remove=controls.to_remove(body),
    )


def parse_address(data: bytes, controls: ControlFields = NO_CONTROLS) -> ParsedAddress:
    body = decode(data, Addressed, controls)
    return ParsedAddress(body.model, body.cache_salt, controls.to_remove(body))
