"""`kvhome worker` and `kvhome doctor`, with no flag that says which engine this is."""

import asyncio
import json

import pytest

from harness.processes import until
from kvhome_workers.agent.events import Cleared, Removed, Stored
from tests.real_engines.clients import CLIENTS, Conversation, Door
from tests.real_engines.fleet import serve_flags
from tests.real_engines.replicas import new_cluster, running_replicas, succeeds
from tests.real_engines.sglang.admin import node_becomes
from tests.real_engines.sglang.engine import CACHE_TOKENS
from tests.real_engines.sglang.events import following
from tests.real_engines.workers import running_workers

CHAT = CLIENTS["chat-streamed"]


def say_directly(node, seed, tokens):
    return Conversation(CHAT, seed).say(Door(node.url, node.key), tokens)


def held_tokens(events):
    held = {}
    for event in events:
        match event:
            case Stored():
                held |= dict.fromkeys(event.hashes, event.block_tokens)
            case Removed():
                for name in event.hashes:
                    del held[name]
            case Cleared():
                held.clear()
    return sum(held.values())


@pytest.mark.parametrize("index", [0, 1], ids=["engine-connects", "engine-binds"])
async def test_events_arrive_live(nodes, index):
    async with following(nodes[index], replay=False) as [heard]:

        async def a_turn_is_heard():
            await asyncio.to_thread(say_directly, nodes[index], seed=None, tokens=20)
            return heard

        await until(a_turn_is_heard)


async def test_replayed_events_add_up_to_what_the_cache_holds(nodes):
    node = nodes[0]
    for number in range(5):
        say_directly(node, f"stranger {number}", CACHE_TOKENS // 5)
    async with following(node) as [heard]:

        async def agree():
            return held_tokens(heard) == await node.metric("kv_evictable_tokens") > 0

        await until(agree, seconds=90)
    assert any(isinstance(event, Removed) for event in heard)


async def test_workers_say_that_events_name_no_session_and_drain_on_sigterm(nodes, etcd):
    cluster, conversation = new_cluster(etcd), Conversation(CHAT, seed="sigterm")
    async with (
        running_workers(nodes, cluster) as workers,
        running_replicas(nodes, etcd, "none", cluster) as (first, second),
    ):
        for node in nodes:
            for number in range(10):
                say_directly(node, f"untagged {number}", tokens=20)
            await node_becomes(first, node.name, lambda n: "be tied" in (n["events_fault"] or ""))
        last = conversation.say(first, tokens=100)

        workers[last.node].popen.terminate()

        assert await asyncio.to_thread(workers[last.node].popen.wait, 200) == 0
        assert conversation.say(second, tokens=20).node != last.node


async def test_doctor_finds_caching_and_counts_and_no_failure(nodes):
    # Its two engines share one core, on which doctor's prompts take a minute or two.
    printed = await succeeds("doctor", "--json", *serve_flags(nodes), seconds=600)
    findings = json.loads(printed)["findings"]
    verdicts = {}
    for finding in findings:
        print("\n{verdict} {check}: {found}".format(**finding), end="")
        verdicts.setdefault(finding["check"], []).append(finding["verdict"])
    assert verdicts["engines"] == ["ok"]
    assert verdicts["prefix-caching"] == verdicts["cached-tokens"] == ["ok", "ok"]
    assert verdicts["pool"] == ["skip"]
