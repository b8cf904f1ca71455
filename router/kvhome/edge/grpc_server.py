"""A gRPC listener, with health and reflection."""

from collections.abc import Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvhome.errors import UserError
from kvhome.plumbing.address import Address
from kvhome.prompt.body import MAX_BODY_BYTES

OPTIONS = [
    # With room for the fields around the largest body.
    ("grpc.max_receive_message_length", MAX_BODY_BYTES + 2**16),
    ("grpc.max_metadata_size", 2**16),
    ("grpc.so_reuseport", 0),
]


class GrpcServer:
    def __init__(self, service: str, health_names: Sequence[str] = ()) -> None:
        """Health checks pass for `service` and for `health_names`, until `fail_readiness`."""
        self.server = grpc.aio.server(options=OPTIONS)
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
