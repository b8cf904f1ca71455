"""One real `kvhome serve`, as its client and its turn log see it."""

import secrets
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import grpc
import msgspec

from harness.processes import until
from kvhome.insight.record import TurnRecord
from kvhome.v1.router_pb2 import Request
from kvhome.v1.router_pb2_grpc import RouterStub
from tests.real_engines.clients import Door
from tests.real_engines.replicas import has_measured, serving
from tests.real_engines.sglang.admin import node_becomes
from tests.real_engines.split.pairs import sessions
from tests.simulated.legs import send


@dataclass
class Front:
    door: Door
    http: aiohttp.ClientSession
    turn_log: Path

    def turns(self):
        lines = self.turn_log.read_bytes().split(b"\n")[:-1] if self.turn_log.exists() else []
        return [msgspec.json.decode(line, type=TurnRecord) for line in lines]

    async def ask(self, api, body):
        """The answer, which is a success, and its line in the turn log."""
        id = secrets.token_hex(8)
        answer = await send(self.http, api, body, {"x-request-id": id})
        assert (answer.status, answer.cut, answer.values("error")) == (200, False, []), answer.raw
        [turn] = await until(lambda: [turn for turn in self.turns() if turn.request_id == id])
        return answer, turn

    async def salt_for(self, body):
        """The `cache_salt` that a vLLM engine would get with this chat request."""
        async with grpc.aio.insecure_channel(self.door.grpc_address) as channel:
            located = await RouterStub(channel).Locate(Request(json_body=msgspec.json.encode(body)))
        return located.cache_salt

    async def has_sent_to(self, engine):
        await node_becomes(self.door, engine.name, lambda node: node["in_flight"])


@asynccontextmanager
async def fronting(engines, *flags):
    with tempfile.TemporaryDirectory(prefix="kvhome-front-") as folder:
        turn_log, engines = Path(folder) / "turns.jsonl", list(engines)
        flags, environment = [*flags, f"--turn-log={turn_log}"], {"XDG_STATE_HOME": folder}
        async with serving(engines, flags, environment, 1) as [door]:
            for engine in engines:
                await node_becomes(door, engine.name, lambda node: node["version"])
            await has_measured(door, engines)
            async with sessions([door], door.key) as [http]:
                yield Front(door, http, turn_log)
