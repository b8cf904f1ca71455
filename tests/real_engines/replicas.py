"""`kvhome serve` processes in front of real engines. Two share a new cluster in a real etcd."""

import json
import secrets
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

import aiohttp

from harness.engines.servers import get
from harness.processes import KVHOME, Process, free_port, kvhome, until
from tests.real_engines.clients import Door
from tests.real_engines.fleet import Engine, serve_flags


def new_cluster(etcd):
    """The variables that make a router or a worker a member."""
    return {
        "KVHOME_ETCD": etcd.endpoint,
        "KVHOME_CLUSTER": f"test-{secrets.token_hex(4)}",
        "KVHOME_SECRET": secrets.token_hex(16),
    }


async def succeeds(*arguments, **options):
    result = await kvhome(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@asynccontextmanager
async def running_replicas(nodes, etcd, pool, environment=None):
    async with serving(nodes, [f"--pool={pool}"], environment or new_cluster(etcd), 2) as replicas:
        for replica in replicas:
            await has_measured(replica, nodes)
        yield replicas


async def has_measured(replica, nodes):
    """Waits for the router's own prompts to vLLM, which must not be in a test's counts."""
    names = {node.name for node in nodes if isinstance(node, Engine)}

    async def knows_their_weights():
        fleet = json.loads(await get(f"{replica.admin_url}/api/v1/nodes"))
        return names <= {node["name"] for node in fleet["nodes"] if node.get("weights")}

    await until(knows_their_weights, seconds=120)


@asynccontextmanager
async def serving(nodes, flags, environment, count):
    command = [*KVHOME, "serve", *serve_flags(nodes), *flags]
    with ExitStack() as stack:
        replicas = []
        for _ in range(count):
            http, grpc, admin = (f"127.0.0.1:{free_port()}" for _ in range(3))
            ports = (f"--listen={http}", f"--grpc-listen={grpc}", f"--admin-listen={admin}")
            process = stack.enter_context(Process(*command, *ports, env=environment))
            replica = Door(f"http://{http}", nodes[0].key, grpc, f"http://{admin}")
            replicas.append((replica, process))
        for replica, process in replicas:
            await until(partial(is_ready, replica, process), seconds=60)
        try:
            yield [replica for replica, _ in replicas]
        except Exception as error:
            for replica, process in replicas:
                error.add_note(f"The replica at {replica.url} logged:\n{process.output}")
            raise


async def is_ready(replica, process):
    assert process.popen.poll() is None, process.output
    with suppress(aiohttp.ClientError):
        await get(f"{replica.url}/readyz")
        return True
    return False
