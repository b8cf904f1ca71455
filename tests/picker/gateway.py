"""A stand-in for a gateway, which speaks `ext_proc` one step at a time."""

import asyncio
import json
from typing import NamedTuple

import grpc

from kvhome.v1 import ext_proc_pb2 as pb
from tests.support.fleet import Reply

DESTINATION = "x-gateway-destination-endpoint"


class Forwarded(NamedTuple):
    """The request as the engine would get it."""

    endpoints: list
    headers: dict
    body: bytes

    status = None


def mutated(headers, mutation):
    kept = {name: value for name, value in headers.items() if name not in mutation.remove_headers}
    return kept | {each.header.key: each.header.raw_value.decode() for each in mutation.set_headers}


def head(headers, ended):
    pairs = [{"key": name, "raw_value": value.encode()} for name, value in headers.items()]
    return {"headers": {"headers": pairs}, "end_of_stream": ended}


class Stream:
    """One request. Where the picker answers by itself, a step returns that `Reply`."""

    def __init__(self, channel):
        self.call = channel.stream_stream(
            "/envoy.service.ext_proc.v3.ExternalProcessor/Process",
            pb.ProcessingRequest.SerializeToString,
            pb.ProcessingResponse.FromString,
        )()

    async def send(self, metadata=None, **part):
        message = pb.ProcessingRequest(**part)
        for namespace, fields in (metadata or {}).items():
            message.metadata_context.filter_metadata[namespace].update(fields)
        # The picker may have answered and left already.
        try:
            await self.call.write(message)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return

    async def ask(self, path, body=None, headers=None, method="POST", subset=None, trailers=False):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {":method": method, ":path": path} | (headers or {})
        hint = {} if subset is None else {f"{DESTINATION}-subset": subset}
        await self.send({"envoy.lb.subset_hint": hint}, request_headers=head(headers, data is None))
        first = asyncio.ensure_future(self.call.read())
        starts = range(0, len(data or b""), 2**20)
        for start in starts:
            last = start == starts[-1] and not trailers
            await self.send(
                request_body={"body": data[start : start + 2**20], "end_of_stream": last}
            )
        if trailers:
            await self.send(request_trailers={})

        message = await first
        if message.HasField("immediate_response"):
            return answer(message)
        headers = mutated(headers, message.request_headers.response.header_mutation)
        assert message.dynamic_metadata["envoy.lb"][DESTINATION] == headers[DESTINATION]
        sent = b"" if data is None else await self._body("request", trailers)
        return Forwarded(headers[DESTINATION].split(","), headers, sent)

    async def begin_reply(self, status=200, streamed=False, served=None, ended=False):
        """Returns the headers that the client would get."""
        kind = "text/event-stream" if streamed else "application/json"
        headers = {":status": str(status), "content-type": kind}
        metadata = served and {"envoy.lb": {f"{DESTINATION}-served": served}}
        await self.send(metadata, response_headers=head(headers, ended))
        return mutated(headers, (await self.call.read()).response_headers.response.header_mutation)

    async def reply(self, body, status=200, streamed=False, served=None, trailers=False):
        headers = await self.begin_reply(status, streamed, served)
        await self.send(response_body={"body": body, "end_of_stream": not trailers})
        if trailers:
            await self.send(response_trailers={})
        passed = await self._body("response", trailers)
        assert await self.call.code() is grpc.StatusCode.OK
        return Reply(status, headers, passed)

    async def read_chunk(self, side="response"):
        message = await self.call.read()
        assert message.HasField(f"{side}_body"), message
        return getattr(message, f"{side}_body").response.body_mutation.streamed_response

    async def _body(self, side, trailers):
        chunks = []
        while not (message := await self.call.read()).HasField(f"{side}_trailers"):
            assert message.HasField(f"{side}_body"), message
            chunk = getattr(message, f"{side}_body").response.body_mutation.streamed_response
            assert len(chunk.body) <= 2**16
            chunks.append(chunk.body)
            if chunk.end_of_stream:
                break
        assert message.HasField(f"{side}_trailers") == trailers
        return b"".join(chunks)


def answer(message):
    immediate = message.immediate_response
    return Reply(immediate.status.code, mutated({}, immediate.headers), immediate.body)


class Gateway:
    def __init__(self, fleet, replica):
        self.fleet, self.replica = fleet, replica
        self.channel = grpc.aio.insecure_channel(str(replica.picker))
        fleet.push_async_exit(self.channel)

    def stream(self):
        return Stream(self.channel)

    async def ask(self, path, body=None, headers=None, **options):
        """Goes no further than the pick."""
        stream = self.stream()
        try:
            return await stream.ask(path, body, headers, **options)
        finally:
            stream.call.cancel()

    async def request(self, path, body=None, headers=None, method="POST", via=None, **options):
        """Sees the request through, to the picked endpoint or else to `via`."""
        stream = options.pop("stream", None) or self.stream()
        sent = await stream.ask(path, body, headers, method, **options)
        if sent.status:
            return sent
        endpoint = via or sent.endpoints[0]
        passed = {name: value for name, value in sent.headers.items() if name[0] != ":"}
        got = await self.fleet.request(method, endpoint, path, sent.body or None, passed)
        streamed = "event-stream" in got.headers["content-type"]
        trailers = options.get("trailers", False)
        return await stream.reply(got.body, got.status, streamed, endpoint, trailers)

    async def say(self, conversation, headers=None, **options):
        reply = await self.request(conversation.path, conversation.next_body(), headers, **options)
        assert reply.status == 200, reply.body
        return reply


async def gateway_for(fleet, **settings):
    return Gateway(fleet, await fleet.router(picker_listen="127.0.0.1:0", **settings))
