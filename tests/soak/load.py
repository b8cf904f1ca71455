"""Conversations that go on through every fault, and a verdict on each request."""

import asyncio
import time
from collections import Counter
from itertools import cycle

import aiohttp

from tests.soak.cluster import CACHE_TOKENS, ENGINES
from tests.support.fleet import PATHS, Conversation, words

ENDINGS = (b"[DONE]", b"message_stop", b"response.completed", b"response.incomplete")
# At four bytes a token.
CROWD_BYTES = 120_000
CROWD = 2 * ENGINES * CACHE_TOKENS * 4 // CROWD_BYTES


class Load:
    def __init__(self, cluster, http):
        self._cluster, self._http = cluster, http
        self.outcomes, self.failures, self.stopping = Counter(), [], False
        self.most_waiting = 0

    async def play(self, chance):
        while not self.stopping:
            conversation = Conversation(chance.choice(list(PATHS)), words(8000, "system"), 2000)
            await self._converse(conversation, 30, chance)

    async def overload(self, chance):
        """Sessions that take twice what the caches hold come at once, for a few turns each.

        A pool that works has room for them all, so half are batch work, which waits its turn.
        """
        systems = (words(CROWD_BYTES, chance.random()) for _ in range(CROWD))
        sessions = zip(systems, cycle(("interactive", "batch")))
        crowd = asyncio.gather(
            *(
                self._converse(Conversation(system=system), 4, chance, priority)
                for system, priority in sessions
            )
        )
        while not (await asyncio.wait([crowd], timeout=0.5))[0]:
            self.most_waiting = max(self.most_waiting, await self._cluster.waiting())
        crowd.result()

    async def _converse(self, conversation, turns, chance, priority="interactive"):
        headers = {"x-session-id": str(conversation.number)} if chance.random() < 0.5 else {}
        headers["x-kvhome-priority"] = priority
        limit = "max_output_tokens" if conversation.api == "responses" else "max_tokens"
        for _ in range(turns):
            await asyncio.sleep(chance.uniform(0, 1))
            if self.stopping:
                return
            body = conversation.next_body() | {"stream": chance.random() < 0.8, limit: 20}
            replica = chance.choice([r for r in self._cluster.parts["replica"] if r.in_service])
            leaves = chance.random() < 0.05
            self.outcomes[await self._turn(replica, conversation.path, body, headers, leaves)] += 1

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
