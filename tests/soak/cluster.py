"""Three replicas, three etcd members, PostgreSQL, and simulated engines with their pool."""

import asyncio
import json
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from harness.processes import KVHOME, Process, free_port, until
from tests.support.mirrors import stored

ENGINES, CACHE_TOKENS = 4, 200_000
TENANTS = "ada", "bo", "cy"


class Part:
    # Whether SIGTERM lets its requests finish.
    graceful = False

    def __init__(self, port, *command, env=None):
        self.port, self.address, self._command = port, f"127.0.0.1:{port}", command
        self.process, self.in_service, self.ended_at, self.outputs = None, False, 0.0, []
        self._env, self.killed_at = {"KVHOME_SECRET": "soak"} | (env or {}), []

    async def start(self):
        self.process = Process(*self._command, env=self._env)
        await self.process.listening(self.port, seconds=60)
        self.in_service = True

    async def suffer(self, how, seconds):
        popen = self.process.popen
        if how == "freeze":
            self.process.freeze()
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
        if how == "kill":
            self.killed_at.append(time.monotonic())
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

    def __init__(self, folder, *flags):
        port, self.admin = free_port(), f"127.0.0.1:{free_port()}"
        listen = f"--listen=127.0.0.1:{port}", f"--admin-listen={self.admin}"
        command = *KVHOME, "serve", *listen, "--grpc-listen=127.0.0.1:0", *flags
        # Each has a disk of its own, which outlasts its process, as a pod's does.
        super().__init__(port, *command, env={"XDG_STATE_HOME": f"{folder}/state-{port}"})


class EtcdMember(Part):
    def __init__(self, member):
        super().__init__(member.port)
        self._member, self.process = member, member.process

    async def start(self):
        if self.process.popen.poll() is not None:
            await self._member.start()
            self.process = self._member.process


class Database(Part):
    def __init__(self, server):
        super().__init__(server.port)
        self._server = server

    async def start(self):
        """It is started and stopped by whoever made it."""

    async def suffer(self, how, seconds):
        server = self._server
        if how == "freeze":
            server.freeze()
            await asyncio.sleep(seconds)
            server.thaw()
            return
        if how == "kill":
            server.kill()
        else:
            server.process.popen.send_signal(signal.SIGINT)
            await until(lambda: server.process.popen.poll() is not None, seconds=60)
        await asyncio.sleep(seconds)
        await server.start()


class Cluster:
    def __init__(self, members, postgres, folder, http):
        self._members, self._http = members, http
        self.database, self.ledger = postgres.new_database(), Path(folder, "ledger.jsonl")
        tenants, pool = Path(folder, "tenants.yaml"), Path(folder, "pool")
        tenants.write_text("\n".join(f"{name}: {{keys: key-of-{name}}}" for name in TENANTS))
        pool.mkdir()
        engines, pools = [], []
        for _ in range(ENGINES):
            port, pool_port = free_port(), free_port()
            flags = f"--listen=127.0.0.1:{port}", "--speed=5", "--pool", f"--pool-dir={pool}"
            command = sys.executable, "-m", "tests.soak.engine", "sim-engine", *flags
            env = {"SOAK_LEDGER": str(self.ledger), "SOAK_NODE": f"127.0.0.1:{port}"}
            engines.append(Part(port, *command, f"--cache-tokens={CACHE_TOKENS}", env=env))
            pools.append(
                Part(pool_port, sys.executable, "-m", "tests.soak.pool_port", pool_port, port)
            )
        nodes = [
            f"--node={e.address},pool={p.address}" for e, p in zip(engines, pools, strict=True)
        ]
        etcd = f"--etcd={','.join(member.endpoint for member in members)}"
        flags = *nodes, etcd, "--pool=lmcache", "--carry-memory-mb=8", "--log-level=warning"
        flags += f"--database={self.database}", f"--tenants={tenants}"
        self.parts = {
            "engine": engines,
            "pool": pools,
            "etcd": [EtcdMember(member) for member in members],
            "database": [Database(postgres)],
            "replica": [Replica(folder, *flags) for _ in range(3)],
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

    async def has_written_all(self):
        return not any([await self._gauge(r, "spool_fill_ratio") for r in self.parts["replica"]])

    async def bill(self):
        return json.loads(await self._get(self.parts["replica"][0], "/api/v1/bill?by=tenant"))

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
