"""Three replicas, three etcd members, and simulated engines with their pool, each a process."""

import asyncio
import json
import signal
import sys
import time
from contextlib import suppress

import aiohttp
import psutil

from harness.processes import KVHOME, Process, free_port, until
from tests.support.mirrors import stored

ENGINES, CACHE_TOKENS = 4, 200_000


class Part:
    # Whether SIGTERM lets its requests finish.
    graceful = False

    def __init__(self, port, *command):
        self.port, self.address, self._command = port, f"127.0.0.1:{port}", command
        self.process, self.in_service, self.ended_at, self.outputs = None, False, 0.0, []

    async def start(self):
        self.process = Process(*self._command, env={"KVHOME_SECRET": "soak"})
        await self.process.listening(self.port, seconds=60)
        self.in_service = True

    async def suffer(self, how, seconds):
        popen = self.process.popen
        if how == "freeze":
            popen.send_signal(signal.SIGSTOP)
            await asyncio.sleep(seconds)
            popen.send_signal(signal.SIGCONT)
            return
        self.in_service = False
        gently = how == "restart" and self.graceful
        if gently:
            await asyncio.sleep(1)  # as the chart's preStop hook does
        else:
            self.ended_at = float("inf")
        popen.send_signal(signal.SIGKILL if how == "kill" else signal.SIGTERM)
        await until(lambda: popen.poll() is not None, seconds=60)
        if not gently:
            self.ended_at = time.monotonic()
        self.outputs.append(self.process.output)
        await asyncio.sleep(seconds)
        await self.start()

    def memory_mb(self):
        return psutil.Process(self.process.popen.pid).memory_info().rss / 2**20


class Replica(Part):
    graceful = True

    def __init__(self, *flags):
        port, self.admin = free_port(), f"127.0.0.1:{free_port()}"
        listen = f"--listen=127.0.0.1:{port}", f"--admin-listen={self.admin}"
        super().__init__(port, *KVHOME, "serve", *listen, "--grpc-listen=127.0.0.1:0", *flags)


class EtcdMember(Part):
    def __init__(self, member):
        super().__init__(member.port)
        self._member, self.process = member, member.process

    async def start(self):
        if self.process.popen.poll() is not None:
            await self._member.start()
            self.process = self._member.process


class Cluster:
    def __init__(self, members, folder, http):
        self._members, self._http = members, http
        engines, pools = [], []
        for _ in range(ENGINES):
            port, pool_port = free_port(), free_port()
            flags = f"--listen=127.0.0.1:{port}", "--speed=5", "--pool", f"--pool-dir={folder}"
            engines.append(
                Part(port, *KVHOME, "sim-engine", *flags, f"--cache-tokens={CACHE_TOKENS}")
            )
            pools.append(
                Part(pool_port, sys.executable, "-m", "tests.soak.pool_port", pool_port, port)
            )
        nodes = [
            f"--node={e.address},pool={p.address}" for e, p in zip(engines, pools, strict=True)
        ]
        etcd = f"--etcd={','.join(member.endpoint for member in members)}"
        flags = *nodes, etcd, "--pool=lmcache", "--carry-memory-mb=8", "--log-level=warning"
        self.parts = {
            "engine": engines,
            "pool": pools,
            "etcd": [EtcdMember(member) for member in members],
            "replica": [Replica(*flags) for _ in range(3)],
        }

    async def __aenter__(self):
        try:
            for parts in self.parts.values():
                await asyncio.gather(*(part.start() for part in parts))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        for parts in self.parts.values():
            for part in parts:
                if part.process:
                    part.process.kill()

    async def waiting(self):
        queues = json.loads(await self._get(self.parts["replica"][0], "/api/v1/nodes"))["queues"]
        return sum(queue["waiting"] for queue in queues.values())

    async def has_no_load(self):
        for replica in self.parts["replica"]:
            nodes = json.loads(await self._get(replica, "/api/v1/nodes"))["nodes"]
            if any(node["in_flight"] or node["backlog_seconds"] for node in nodes):
                return False
            if await self._gauge(replica, "open_requests") or await self._gauge(
                replica, "body_bytes"
            ):
                return False
        return True

    async def mirrors_equal_etcd(self):
        branches = sum(key.startswith("branches/") for key in await stored(self._members[0]))
        with suppress(aiohttp.ClientError):
            return all(
                [await self._gauge(r, "branches") == branches for r in self.parts["replica"]]
            )

    def logged_errors(self):
        logs = [text for r in self.parts["replica"] for text in (*r.outputs, r.process.output)]
        lines = [line for text in logs for line in text.splitlines()]
        return [line for line in lines if '"level":"error"' in line or "Traceback" in line]

    async def _get(self, replica, path):
        async with self._http.get(f"http://{replica.admin}{path}") as response:
            return await response.text()

    async def _gauge(self, replica, name):
        text = await self._get(replica, "/metrics")
        return float(text.partition(f"\nkvhome_{name} ")[2].partition("\n")[0])
