"""KV events in the engines' formats, and a publisher with the sockets and replay that they have."""

import asyncio
import time

import msgspec
import zmq
import zmq.asyncio
from aiohttp import web

from harness.processes import free_port
from kvhome.plumbing.tasks import in_background
from kvhome_workers.agent.sources import Source

BLOCK_TOKENS = 16


def tag(session, turn=1, branch=1):
    return f"{session:016x}-{branch:016x}-{turn}"


def stored(hashes, parent=None, session_id=None, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": list(hashes),
        "parent_block_hash": parent,
        "token_ids": [7] * BLOCK_TOKENS * len(hashes),
        "block_size": BLOCK_TOKENS,
        "lora_id": None,
        "medium": "GPU",
        "session_id": session_id,
    } | fields


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": "GPU"} | fields


def batch(*events):
    return msgspec.msgpack.encode([time.time(), events, 0])


def answering(path, body):
    """Makes a simulated engine say where its events are."""

    async def meddle(request, handler):
        return web.json_response(body) if request.path == path else await handler(request)

    return meddle


class Publisher:
    """It binds or connects on loopback, whichever host its endpoint names."""

    def __init__(self, replay=True, binds=False):
        self.port, self._binds = free_port(), binds
        self.source = Source(
            f"tcp://{'*' if binds else '127.0.0.1'}:{self.port}",
            f"tcp://127.0.0.1:{free_port()}" if replay else None,
        )
        # The replay buffer by number, and the numbers that the next replay is to drop.
        self.buffer, self.dropped_in_replay = {}, set()
        self.number = 0

    async def __aenter__(self):
        context = zmq.asyncio.Context.instance()
        # XPUB is PUB, but shows when a subscriber has joined.
        self._live, self._replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        (self._live.bind if self._binds else self._live.connect)(f"tcp://127.0.0.1:{self.port}")
        if self.source.replay_endpoint:
            self._replay.bind(self.source.replay_endpoint)
        self._replaying = in_background(self._serve_replays())
        await self._replaying.__aenter__()
        return self

    async def __aexit__(self, *error):
        await self._replaying.__aexit__(*error)
        self._live.close(0)
        self._replay.close(0)

    async def subscribed(self):
        await asyncio.wait_for(self._live.recv(), 30)

    async def send(self, *events, lost=False, payload=None):
        number, self.number = self.number, self.number + 1
        self.buffer[number] = payload or batch(*events)
        if not lost:
            await self.send_again(number)

    async def send_again(self, number):
        await self._live.send_multipart([b"kv", number.to_bytes(8), self.buffer[number]])

    async def _serve_replays(self):
        while True:
            client, _, start = await self._replay.recv_multipart()
            replies = [(n, b) for n, b in self.buffer.items() if n >= int.from_bytes(start)]
            dropped, self.dropped_in_replay = self.dropped_in_replay, set()
            for number, payload in [*replies, (-1, b"")]:
                if number not in dropped:
                    frames = [client, b"", b"kv", number.to_bytes(8, signed=True), payload]
                    await self._replay.send_multipart(frames)
