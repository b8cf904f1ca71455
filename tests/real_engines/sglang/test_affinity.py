"""Conversations stay on their engine and in their tenant's cache, and their counts are recorded."""

from dataclasses import replace
from itertools import pairwise

import pytest

from tests.real_engines.clients import CLIENTS, Conversation
from tests.real_engines.replicas import new_cluster, running_replicas
from tests.real_engines.sglang.admin import records_of
from tests.real_engines.sglang.engine import TEMPLATE_TOKENS

TURNS = 3


@pytest.mark.parametrize("client", CLIENTS)
async def test_turns_alternating_between_replicas_stay_home_and_hit(nodes, replicas, client):
    before = {node.name: await node.metric("cached_tokens_total") for node in nodes}
    conversation = Conversation(CLIENTS[client], seed=client)

    turns = [conversation.say(replicas[0], tokens=300)]
    turns += [conversation.say(replicas[number % 2], tokens=60) for number in range(1, TURNS)]

    home, cached = turns[0].node, [turn.cached_tokens or 0 for turn in turns]
    print(f"\n{client} on {home}, cached/prompt tokens:", ", ".join(map(str, turns)))
    assert [turn.node for turn in turns] == [home] * TURNS
    assert cached[0] <= TEMPLATE_TOKENS
    for previous, turn in pairwise(turns):
        # Its last token may merge with the text that follows.
        assert turn.cached_tokens >= previous.prompt_tokens - 1
    # The router's records and the engines' own counts agree with what the client was told.
    records = await records_of(replicas[0], turns[0].headers["x-kvhome-session"], TURNS)
    assert [record["prompt_tokens"] for record in records] == [t.prompt_tokens for t in turns]
    assert [record["cache_read_tokens"] for record in records[1:]] == cached[1:]
    hits = {n.name: await n.metric("cached_tokens_total") - before[n.name] for n in nodes}
    assert hits.pop(home) == sum(cached)
    assert list(hits.values()) == [0]


def test_new_conversations_use_both_engines(nodes, replicas):
    conversations = [Conversation(CLIENTS["chat-whole"], seed=f"spread {n}") for n in range(8)]
    homes = {conversation.say(replicas[0], tokens=100).node for conversation in conversations}
    assert homes == {node.name for node in nodes}


async def test_tenant_hits_its_own_prompt_and_never_anothers(nodes, etcd, tmp_path):
    tenants = tmp_path / "tenants.yaml"
    tenants.write_text("red: {keys: [key-of-red]}\nblue: {keys: [key-of-blue]}\n")
    environment = new_cluster(etcd) | {"KVHOME_TENANTS": str(tenants)}
    # With one engine, only the salt can keep the tenants apart.
    async with running_replicas(nodes[:1], etcd, "none", environment) as (first, second):
        for name, client in CLIENTS.items():
            cold, other, again = [
                Conversation(client, seed=f"tenants {name}").say(replace(door, key=key), 100)
                for door, key in (
                    (first, "key-of-red"),
                    (first, "key-of-blue"),
                    (second, "key-of-red"),
                )
            ]
            assert (other.cached_tokens or 0) <= TEMPLATE_TOKENS, name
            assert again.cached_tokens == cold.prompt_tokens - 1, name
