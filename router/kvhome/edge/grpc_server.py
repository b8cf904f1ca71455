"""A gRPC listener, with health and reflection."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvhome.edge.grpc_reading import Context, MessageReader, PlainServices
from kvhome.errors import UserError
from kvhome.plumbing.address import Address
from kvhome.prompt.body import MAX_BODY_BYTES

# Room for the fields around a body.
ENVELOPE_BYTES = 2**16

Method = Callable[[object, Context], Awaitable[None]]


def options(max_body_bytes: int = MAX_BODY_BYTES) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", max_body_bytes + ENVELOPE_BYTES),
        ("grpc.max_metadata_size", 2**16),
        ("grpc.so_reuseport", 0),
        # A call whose message has not been asked for may send only this much of it.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 2**16),
    ]


class GrpcServer:
    def __init__(
        self,
        service: str,
        methods: Mapping[str, Method],
        reader: MessageReader,
        health_names: Sequence[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """Each method is served as a stream of bytes, so that it says when a message is read.

        Health checks pass for `service` and for `health_names`, until `fail_readiness`.
        """
        self.server = grpc.aio.server(None, None, [PlainServices(reader)], options(max_body_bytes))
        serialize = methodcaller("SerializeToString")
        handlers: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(method, None, serialize)
            for name, method in methods.items()
        }
        self.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, handlers)]
        )
        self._on_stop = on_stop
        self.health = health.aio.HealthServicer()
        self._names = ["", service, *health_names]
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self.server)
        services = [service, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self.server)

    async def listen(self, address: Address, tls: grpc.ServerCredentials | None) -> Address:
        address.check_free()
        try:
            if tls:
                port = self.server.add_secure_port(str(address), tls)
            else:
                port = self.server.add_insecure_port(str(address))
        except RuntimeError:
            raise UserError(f"cannot listen on {address}") from None
        for name in self._names:
            await self.health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self.server.start()
        return Address(address.host, port)

    async def fail_readiness(self) -> None:
        for name in self._names:
            if name != "liveness":
                await self.health.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)

    async def stop(self, grace_seconds: float) -> None:
        await self.health.enter_graceful_shutdown()
        await self.server.stop(grace_seconds)
        self._on_stop()
