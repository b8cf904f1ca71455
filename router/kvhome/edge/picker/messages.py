"""Envoy's `ext_proc` messages, to and from plain values."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
from envoy.service.ext_proc.v3 import external_processor_pb2 as pb

from kvhome.edge.grpc_reading import decoded

DESTINATION = "x-gateway-destination-endpoint"
# Each a namespace of the filter metadata, and a key in it.
PICKED = "envoy.lb", DESTINATION
SERVED = "envoy.lb", f"{DESTINATION}-served"
SUBSET = "envoy.lb.subset_hint", f"{DESTINATION}-subset"
# Values of Envoy's BodySendMode and HeaderAppendAction.
FULL_DUPLEX_STREAMED = 4
OVERWRITE_IF_EXISTS_OR_ADD = 2

Side = Literal["request", "response"]
# The generated classes come without types.
Message = Any


def parse(data: bytes) -> Message:
    return decoded(data, pb.ProcessingRequest)


def read_headers(part: Message) -> dict[str, str]:
    return {
        header.key.lower(): header.raw_value.decode(errors="surrogateescape") or header.value
        for header in part.headers.headers
    }


def read_endpoints(message: Message, namespace: str, key: str) -> list[str] | None:
    """Gateways give a list, or one string with commas. None if the key is not set."""
    struct = message.metadata_context.filter_metadata.get(namespace)
    if struct is None or key not in struct.fields:
        return None
    value = struct.fields[key]
    entries = [each.string_value for each in value.list_value.values]
    return [entry.strip() for entry in entries or value.string_value.split(",")]


def is_full_duplex(message: Message) -> bool:
    """Or may be: not every gateway says."""
    config = message.protocol_config
    modes = {config.request_body_mode, config.response_body_mode}
    return not message.HasField("protocol_config") or modes == {FULL_DUPLEX_STREAMED}


def destination(endpoints: str, changed: Mapping[str, str], removed: Iterable[str]) -> Message:
    mutation = _mutation({**changed, DESTINATION: endpoints}, removed)
    # The gateway may have chosen a route by the client's headers, before ours were there.
    response = {"header_mutation": mutation, "clear_route_cache": True}
    message = pb.ProcessingResponse(request_headers={"response": response})
    namespace, key = PICKED
    message.dynamic_metadata[namespace] = {key: endpoints}
    return message


def response_headers(changed: Mapping[str, str]) -> Message:
    response = {"header_mutation": _mutation(changed)}
    return pb.ProcessingResponse(response_headers={"response": response})


def body(side: Side, chunk: bytes, last: bool) -> Message:
    message = pb.ProcessingResponse()
    streamed = getattr(message, f"{side}_body").response.body_mutation.streamed_response
    streamed.body, streamed.end_of_stream = chunk, last
    return message


def trailers(side: Side) -> Message:
    return pb.ProcessingResponse(**{f"{side}_trailers": {}})


def immediate(status: int, headers: Mapping[str, str], content: object) -> Message:
    """The gateway answers with this itself. If its answer has begun, it cuts the connection."""
    mutation = _mutation({**headers, "content-type": "application/json"})
    answer = {"status": {"code": status}, "headers": mutation, "body": msgspec.json.encode(content)}
    return pb.ProcessingResponse(immediate_response=answer)


def _mutation(changed: Mapping[str, str], removed: Iterable[str] = ()) -> dict[str, object]:
    options = [
        {
            "header": {"key": name, "raw_value": value.encode(errors="surrogateescape")},
            "append_action": OVERWRITE_IF_EXISTS_OR_ADD,
        }
        for name, value in changed.items()
    ]
    return {"set_headers": options, "remove_headers": sorted({*removed} - {*changed})}
