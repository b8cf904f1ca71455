"""A warm turn whose home is busy with someone else's cold prefill."""

import asyncio
import json
import time

from harness.engines.servers import get
from harness.processes import until
from tests.real_engines.clients import CLIENTS, Conversation
from tests.real_engines.fleet import CHUNK_TOKENS
from tests.real_engines.replicas import running_replicas, succeeds

WARM_TOKENS = 2 * CHUNK_TOKENS
COLD_TOKENS = 3000
# For the cold prompt to be tokenized and scheduled. The engine's metrics lag by a whole step.
HEAD_START_SECONDS = 0.5


def neighbours(replica, policy):
    """Two conversations with one home, and that home."""
    by_home = {}
    while True:
        conversation = Conversation(CLIENTS["chat-streamed"], seed=f"busy {policy} {len(by_home)}")
        home = conversation.say(replica, WARM_TOKENS).node
        if home in by_home:
            return by_home[home], conversation, home
        by_home[home] = conversation


async def warm_turn_beside_a_cold_one(nodes, replica, policy):
    await succeeds("policy", policy, "--admin", replica.admin_url)
    warm, cold, home = neighbours(replica, policy)
    for node in nodes:
        await until(node.has_shared_its_chunks)

    async def is_busy():
        fleet = json.loads(await get(f"{replica.admin_url}/api/v1/nodes"))
        return any(node["in_flight"] for node in fleet["nodes"])

    prefill = asyncio.create_task(asyncio.to_thread(cold.say, replica, COLD_TOKENS))
    await until(is_busy)
    await asyncio.sleep(HEAD_START_SECONDS)
    started = time.monotonic()
    turn = await asyncio.to_thread(warm.say, replica, 20)
    print(f"\nbusy home, policy {policy}: {turn}, whole turn {time.monotonic() - started:.2f} s")
    assert (await prefill).node == home
    return turn, home


async def test_warm_turn_moves_and_comes_back_cached_where_hashing_leaves_it_waiting(nodes, etcd):
    async with running_replicas(nodes, etcd, "lmcache") as (replica, _):
        # Hashing goes first, and the router learns how fast these engines are meanwhile.
        sticky, sticky_home = await warm_turn_beside_a_cold_one(nodes, replica, "hash")
        moved, home = await warm_turn_beside_a_cold_one(nodes, replica, "priced")

    assert sticky.node == sticky_home
    assert moved.node != home
    assert moved.headers["x-kvhome-reason"] == "moved-busy"
    assert moved.cached_tokens >= WARM_TOKENS
