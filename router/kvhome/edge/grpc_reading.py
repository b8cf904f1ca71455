"""Reads gRPC messages within the router's memory.

gRPC gives a message only when it is whole, and says nothing of its size before. Until it is asked
for one, though, flow control holds the sender back. So only a few are asked for at a time.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import grpc
from google.protobuf.message import DecodeError, Message

from kvhome.errors import Refusal

# While other calls wait for their turn, a message may take this long to arrive.
CONTESTED_SECONDS = 1.0
# Health checks and reflection have no use for a longer message.
MAX_PLAIN_BYTES = 2**16

# What a read or a write raises once the client has gone.
CLIENT_LEFT = grpc.aio.BaseError, asyncio.InvalidStateError

Context = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)


class MessageReader:
    def __init__(self, at_once: int) -> None:
        """One sender gets half of the turns at most."""
        self._turns, self._share = asyncio.Semaphore(at_once), max(1, at_once // 2)
        self._senders: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._waiting = 0

    async def read(self, context: Context, sender: str) -> bytes | None:
        """None if the client has no more to send."""
        own = self._senders.setdefault(sender, asyncio.Semaphore(self._share))
        async with own:
            self._waiting += 1
            try:
                await self._turns.acquire()
            finally:
                self._waiting -= 1
            reading = asyncio.ensure_future(context.read())
            try:
                while not (await asyncio.wait([reading], timeout=CONTESTED_SECONDS))[0]:
                    if self._waiting or own.locked():
                        raise Refusal(408, "The message came too slowly, and others were waiting.")
                return data if isinstance(data := reading.result(), bytes) else None
            finally:
                reading.cancel()
                self._turns.release()


def decoded(data: bytes, shape: type[M]) -> M:
    try:
        return shape.FromString(data)
    except DecodeError:
        raise Refusal(400, f"The message is not a valid {shape.DESCRIPTOR.full_name}.") from None


class PlainServices(grpc.aio.ServerInterceptor):
    """Has health checks and reflection, which need no key, read their messages in the same way."""

    def __init__(self, reader: MessageReader) -> None:
        self._reader = reader

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or not handler_call_details.method.startswith("/grpc."):
            return handler

        async def read(context: Context) -> Any:
            data = await self._reader.read(context, context.peer())
            if data and len(data) > MAX_PLAIN_BYTES:
                raise Refusal(413, "The message is too long.")
            return None if data is None else handler.request_deserializer(data)

        async def requests(context: Context) -> AsyncIterator[Any]:
            with suppress(Refusal, DecodeError):
                while (request := await read(context)) is not None:
                    yield request
                return
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is not valid.")

        async def serve(_: object, context: Context) -> None:
            if handler.stream_stream:
                async for response in handler.stream_stream(requests(context), context):
                    await context.write(response)
                return
            async for request in requests(context):
                if response := await (handler.unary_unary or handler.unary_stream)(
                    request, context
                ):
                    await context.write(response)
                return

        return grpc.stream_stream_rpc_method_handler(serve, None, handler.response_serializer)
