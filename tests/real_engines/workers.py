"""A `kvhome worker` process beside each engine."""

import asyncio
from contextlib import ExitStack, asynccontextmanager

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness.processes import KVHOME, Process, free_port


@asynccontextmanager
async def running_workers(nodes, environment):
    with ExitStack() as stack:
        workers, ports = {}, [free_port() for _ in nodes]
        for node, port in zip(nodes, ports, strict=True):
            flags = f"--engine={node.url}", f"--engine-key={node.key}", f"--listen=127.0.0.1:{port}"
            worker = Process(*KVHOME, "worker", *flags, *node.worker_flags, env=environment)
            workers[node.name] = stack.enter_context(worker)
        try:
            await asyncio.gather(*map(registered, ports))
            yield workers
        except Exception as error:
            for name, worker in workers.items():
                error.add_note(f"The worker of {name} logged:\n{worker.output}")
            raise


async def registered(port):
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel, asyncio.timeout(60):
        stub = health_pb2_grpc.HealthStub(channel)
        async for reply in stub.Watch(health_pb2.HealthCheckRequest(), wait_for_ready=True):
            if reply.status == reply.SERVING:
                return
