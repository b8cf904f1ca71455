"""Conversations that go on through every fault, and a verdict on each request."""

import asyncio
import time
from collections import Counter

import aiohttp

from tests.support.fleet import PATHS, Conversation, words

ENDINGS = (b"[DONE]", b"message_stop", b"response.completed", b"response.incomplete")


class Load:
    def __init__(self, cluster, http):
        self._cluster, self._http = cluster, http
        self.outcomes, self.failures, self.stopping = Counter(), [], False

    async def play(self, chance):
        while not self.stopping:
            conversation = Conversation(chance.choice(list(PATHS)), words(8000, "system"), 2000)
            headers = {"x-session-id": str(conversation.number)} if chance.random() < 0.5 else {}
            for _ in range(30):
                await asyncio.sleep(chance.uniform(0, 1))
                if self.stopping:
                    return
                limit = "max_output_tokens" if conversation.api == "responses" else "max_tokens"
                body = conversation.next_body() | {"stream": chance.random() < 0.8, limit: 20}
                replica = chance.choice([r for r in self._cluster.parts["replica"] if r.in_service])
                leaves = chance.random() < 0.05
                self.outcomes[
                    await self._turn(replica, conversation.path, body, headers, leaves)
                ] += 1

    async def _turn(self, replica, path, body, headers, leaves):
        started, node, url = time.monotonic(), None, f"http://127.0.0.1:{replica.port}{path}"
        try:
            async with self._http.post(url, json=body, headers=headers) as response:
                node = response.headers.get("x-kvhome-node")
                if leaves and response.ok:
                    return "left by the client"
                reply = await response.read()
            if response.ok and (not body["stream"] or any(each in reply for each in ENDINGS)):
                return "answered"
            failure = f"{response.status} {reply[-200:]}"
        except (aiohttp.ClientError, TimeoutError) as error:
            failure = repr(error)
        engines = [each for each in self._cluster.parts["engine"] if each.address == node]
        if any(part.ended_at >= started for part in (replica, *engines)):
            return "in flight on a killed process"
        self.failures.append(f"{path} through {replica.port} on {node}: {failure}")
        return "FAILED"
