"""Envoy's `ext_proc` messages, to and from plain values."""

from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

from kvhome.edge.grpc_reading import decoded
from kvhome.v1 import ext_proc_pb2 as pb

DESTINATION = "x-gateway-destination-endpoint"
# Each a namespace of the filter metadata, and a key in it.
PICKED = "envoy.lb", DESTINATION
SERVED = "envoy.lb", f"{DESTINATION}-served"
SUBSET = "envoy.lb.subset_hint", f"{DESTINATION}-subset"
# Values of Envoy's BodySendMode and HeaderAppendAction.
FULL_DUPLEX_STREAMED = 4
OVERWRITE_IF_EXISTS_OR_ADD = 2

Side = Literal["request", "response"]
Message = pb.ProcessingRequest
Response = pb.ProcessingResponse


def parse(data: bytes) -> Message:
    return decoded(data, Message)


def read_headers(part: Message.Head) -> dict[str, str]:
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


def destination(endpoints: str, changed: Mapping[str, str], removed: Iterable[str]) -> Response:
    mutation = _mutation({**changed, DESTINATION: endpoints}, removed)
    # The gateway may have chosen a route by the client's headers, before ours were there.
    edits = Response.Edits(header_mutation=mutation, clear_route_cache=True)
    message = Response(request_headers=Response.Proceed(response=edits))
    namespace, key = PICKED
    message.dynamic_metadata[namespace] = {key: endpoints}
    return message


def response_headers(changed: Mapping[str, str], removed: Iterable[str]) -> Response:
    edits = Response.Edits(header_mutation=_mutation(changed, removed))
    return Response(response_headers=Response.Proceed(response=edits))


def body(side: Side, chunk: bytes, last: bool) -> Response:
    message = Response()
    streamed = getattr(message, f"{side}_body").response.body_mutation.streamed_response
    streamed.body, streamed.end_of_stream = chunk, last
    return message


def trailers(side: Side) -> Response:
    message = Response()
    getattr(message, f"{side}_trailers").SetInParent()
    return message


def immediate(status: int, headers: Mapping[str, str], content: object) -> Response:
    """The gateway answers with this itself. If its answer has begun, it cuts the connection."""
    mutation = _mutation({**headers, "content-type": "application/json"})
    answer = Response.Answer(
        status=Response.Status(code=status), headers=mutation, body=msgspec.json.encode(content)
    )
    return Response(immediate_response=answer)


def _mutation(changed: Mapping[str, str], removed: Iterable[str] = ()) -> Response.HeaderEdits:
    edits = Response.HeaderEdits(remove_headers=sorted({*removed} - {*changed}))
    for name, value in changed.items():
        header = Message.Header(key=name, raw_value=value.encode(errors="surrogateescape"))
        edits.set_headers.add(header=header, append_action=OVERWRITE_IF_EXISTS_OR_ADD)
    return edits
