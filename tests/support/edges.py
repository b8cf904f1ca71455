"""One way to play a turn through each edge, so that one scenario can run through them all."""

import asyncio
import json
import re
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import grpc

from kvhome.v1 import router_pb2 as pb
from tests.picker.gateway import Gateway
from tests.support.fleet import PATHS

APIS = dict(zip(PATHS.values(), pb.Api.values(), strict=True))
STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class Result(NamedTuple):
    # 200 only for a whole answer.
    status: int
    # Empty if the router answered by itself.
    labels: dict
    text: str = ""

    node = property(lambda self: self.labels["x-kvhome-node"])
    reason = property(lambda self: self.labels["x-kvhome-reason"])
    session = property(lambda self: self.labels["x-kvhome-session"])


def result_of(reply):
    in_stream = reply.status == 200 and bool(re.search(rb'"error"(?!: ?null)', reply.body))
    return Result(502 if in_stream else reply.status, reply.headers, reply.body.decode())


class Edge:
    # Whether the router takes the request to the engine, and so can try a second node.
    retries = True

    def __init__(self, fleet, replica):
        self.fleet, self.replica = fleet, replica

    async def say(self, conversation, headers=None, **fields):
        return await self.send(conversation.path, conversation.next_body() | fields, headers)


class Http(Edge):
    async def send(self, path, body, headers=None):
        try:
            return result_of(await self.fleet.post(self.replica, path, body, headers))
        except aiohttp.ClientPayloadError:
            return Result(502, {})


class Picker(Edge):
    retries = False

    def __init__(self, fleet, replica):
        super().__init__(fleet, replica)
        self._gateway = Gateway(fleet, replica)

    async def send(self, path, body, headers=None):
        stream = self._gateway.stream()
        try:
            return result_of(await self._gateway.request(path, body, headers, stream=stream))
        finally:
            stream.call.cancel()


class Generate(Edge):
    _stub = None

    async def send(self, path, body, headers=None):
        self._stub = self._stub or await self.fleet.stub(self.replica)
        message = pb.Request(json_body=json.dumps(body).encode(), api=APIS[path])
        try:
            return await self._call(message, tuple((headers or {}).items()), path)
        except grpc.aio.AioRpcError as error:
            return Result(
                STATUSES[error.code().name], dict(error.initial_metadata()), error.details()
            )

    async def _call(self, message, metadata, path):
        call = self._stub.Generate(message, metadata=metadata)
        events = [event async for event in call]
        assert events[-1].HasField("usage")
        return Result(200, dict(await call.initial_metadata()))


class Route(Generate):
    retries = False

    async def _call(self, message, metadata, path):
        call = self._stub.Route(metadata=metadata)
        try:
            with suppress(asyncio.InvalidStateError):  # it has been refused already
                await call.write(pb.RouteRequest(request=message))
            decision = await call.read()
            headers, address = dict(metadata) | dict(decision.headers), decision.url[7:]
            body = json.loads(message.json_body)
            for name in ("model", "cache_salt"):
                body |= {name: getattr(decision, name)} if getattr(decision, name) else {}
            reply = result_of(await self.fleet.request("POST", address, path, body, headers))
            await call.write(pb.RouteRequest(outcome=pb.Outcome(failed=reply.status != 200)))
            assert await call.read() is grpc.aio.EOF
            return reply._replace(labels=dict(await call.initial_metadata()))
        finally:
            call.cancel()


EDGES = {"http": Http, "generate": Generate, "picker": Picker, "route": Route}
