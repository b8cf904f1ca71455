"""`kvhome worker` beside each engine, with no flag that says where its events are."""

import asyncio
import json

from harness.engines.servers import get
from harness.processes import until
from kvhome_workers.agent.residency import SETTLE_SECONDS
from tests.real_engines.clients import CLIENTS, Conversation, Door
from tests.real_engines.fleet import BLOCK_TOKENS, CACHE_TOKENS, CHUNK_TOKENS, Counters
from tests.real_engines.replicas import new_cluster, running_replicas
from tests.real_engines.workers import running_workers

CHAT = CLIENTS["chat-streamed"]


def crowd_out(node, tokens):
    """Strangers go straight to the engine, so that only its events can tell the routers."""
    for number in range(4):
        stranger = Conversation(CHAT, seed=f"stranger {number}")
        stranger.say(Door(node.url, node.key), tokens // 4)


async def test_router_expects_the_miss_after_an_eviction_and_names_it(nodes, etcd):
    cluster, conversation = new_cluster(etcd), Conversation(CHAT, seed="evicted")
    async with (
        running_workers(nodes, cluster),
        running_replicas(nodes, etcd, "none", cluster) as (first, second),
    ):
        conversation.say(first, tokens=1000)
        last = conversation.say(second, tokens=300)
        [home] = [node for node in nodes if node.name == last.node]
        conversation.write(tokens=40)
        await until(lambda: conversation.locate(first).cached_tokens > 0.9 * last.prompt_tokens)

        crowd_out(home, CACHE_TOKENS - 900)
        await home.empty_pool()
        async with asyncio.timeout(60):
            expected = await settled(lambda: conversation.locate(first).cached_tokens)
        turn = conversation.send(first)

        url = f"{first.admin_url}/api/v1/session?id={turn.headers['x-kvhome-session']}"

        async def recorded():
            session = json.loads(await get(url))
            assert not session["silent_replicas"]
            return [each for each in session["turns"] if each["turn"] == 3]

        [record] = await until(recorded)
    print(f"\neviction: {last}, then {expected} expected, and {turn}: {record['causes']}")
    assert turn.node == home.name
    assert 0 < turn.cached_tokens < last.prompt_tokens - 4 * BLOCK_TOKENS
    assert abs(record["expected_cached_tokens"] - turn.cached_tokens) <= 2 * BLOCK_TOKENS
    assert record["causes"] == ["evicted"]


async def settled(read):
    """A worker tells of a small loss once it has stopped growing."""
    last = None
    while (value := read()) != last:
        last = value
        await asyncio.sleep(2 * SETTLE_SECONDS)
    return value


async def test_sigterm_has_the_other_worker_load_the_session_and_then_ends(nodes, etcd):
    cluster, conversation = new_cluster(etcd), Conversation(CHAT, seed="sigterm")
    async with (
        running_workers(nodes, cluster) as workers,
        running_replicas(nodes, etcd, "grpc", cluster) as (first, second),
    ):
        last = conversation.say(first, tokens=2 * CHUNK_TOKENS)
        [new] = [node for node in nodes if node.name != last.node]
        before, worker = await new.counters(), workers[last.node]

        worker.popen.terminate()
        assert await asyncio.to_thread(worker.popen.wait, 120) == 0

        ahead = await new.counters() - before
        turn = conversation.say(second, tokens=40)
        print(f"\nSIGTERM: {last}, then {turn}")
        assert "sessions carried: 1)" in worker.output
    assert ahead == Counters(host_memory_chunks=2)
    assert (turn.node, turn.cached_tokens) == (new.name, 2 * CHUNK_TOKENS)
