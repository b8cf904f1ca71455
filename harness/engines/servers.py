"""The engines' and pools' processes, each with a log and a process group of its own."""

import asyncio
import fcntl
import os
import signal
import socket
import struct
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from harness.engines.install import CACHE

LOGS = CACHE / "logs"
# Chat templates that render tools, which the model's own does not. They differ only in that the
# second refuses a system message anywhere but at the start.
TOOLS_TEMPLATE = Path(__file__).with_name("templates") / "tools.jinja"
SYSTEM_FIRST_TEMPLATE = TOOLS_TEMPLATE.with_name("system_first.jinja")
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",  # Or vLLM probes a public address to find its own.
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONHASHSEED": "0",  # Both engines must hash a chunk alike.
}

# Kills its process group when standard input closes, as it does however the parent ends.
TETHER = 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@" </dev/null'

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def bring_up_loopback():
    """In a new network namespace. Anywhere else it refuses, since sockets would be exposed."""
    outside = [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]
    assert not outside, "run this under: unshare --map-root-user --net"
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


async def get(url):
    async with aiohttp.request("GET", url, raise_for_status=True) as reply:
        return await reply.text()


@dataclass
class Server:
    popen: subprocess.Popen
    log: Path

    async def answers(self, url):
        while True:
            assert self.popen.poll() is None, f"{self.log} ends:\n{self.log.read_text()[-4000:]}"
            with suppress(aiohttp.ClientError):
                return await get(url)
            await asyncio.sleep(0.5)

    def kill(self):
        """Ends it and its children at once, as the loss of a machine would."""
        os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


@contextmanager
def server(name, command, **environment):
    """Runs a command in a process group of its own, since vLLM's children outlive their parent."""
    LOGS.mkdir(exist_ok=True)
    log = LOGS / f"{name}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            ["sh", "-c", TETHER, name, *command],
            env=os.environ | ENVIRONMENT | environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as popen,
    ):
        try:
            yield Server(popen, log)
        finally:
            popen.terminate()  # Gently first, so that it frees its shared memory.
            with suppress(subprocess.TimeoutExpired):
                popen.wait(30)
