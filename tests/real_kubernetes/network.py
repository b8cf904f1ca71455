"""A bridge, and a network namespace on it for each pod."""

import asyncio
import itertools
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

from harness.processes import Process, until

# A range that is reserved for examples. EndpointSlices reject loopback addresses.
HOST = "192.0.2.1"
_numbers = itertools.count(10)


async def _ip(script, *prefix):
    command = [*prefix, "ip", "-batch", "-"]
    await asyncio.to_thread(subprocess.run, command, input=script, text=True, check=True)


async def make_bridge():
    # The kernel puts its tunnel devices, which are down, in every new namespace.
    up = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True)
    assert not up, "this suite needs a network of its own: run `make test-kubernetes`"
    await _ip(f"""
        link set lo up
        link add name pods address 02:00:00:00:00:01 type bridge
        address add {HOST}/24 dev pods
        link set pods up
    """)


@asynccontextmanager
async def pod_network():
    """Yields the pod's address, and the words that run a command in its network."""
    number = next(_numbers)
    address = f"192.0.2.{number}"
    with Process("unshare", "--net", "sleep", "infinity") as holder:
        pid = holder.popen.pid
        await until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
        inside = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        await _ip(f"""
            link add name pod{number} type veth peer name eth0 netns {pid}
            link set pod{number} master pods up
        """)
        await _ip(f"link set lo up\naddress add {address}/24 dev eth0\nlink set eth0 up\n", *inside)
        yield address, inside
