"""Conversations stay on their engine, whichever replica takes the turn."""

from itertools import pairwise

import pytest
import pytest_asyncio

from tests.real_engines.clients import CLIENTS, Conversation
from tests.real_engines.fleet import BLOCK_TOKENS
from tests.real_engines.replicas import running_replicas

TURNS = 4


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def replicas(nodes, etcd):
    async with running_replicas(nodes, etcd, "lmcache") as replicas:
        yield replicas


@pytest.mark.parametrize("client", CLIENTS)
async def test_turns_alternating_between_replicas_stay_home_and_hit(nodes, replicas, client):
    before = {node.name: await node.counters() for node in nodes}
    conversation = Conversation(CLIENTS[client], seed=client)

    turns = [conversation.say(replicas[0], tokens=300)]
    turns += [conversation.say(replicas[number % 2], tokens=60) for number in range(1, TURNS)]

    home = turns[0].node
    print(f"\n{client} on {home}, cached/prompt tokens:", ", ".join(map(str, turns)))
    assert [turn.node for turn in turns] == [home] * TURNS
    assert turns[0].cached_tokens == 0
    for previous, turn in pairwise(turns):
        assert turn.cached_tokens > previous.prompt_tokens - BLOCK_TOKENS
    # The engines' own counts agree with the header.
    served = {n.name: (await n.counters() - before[n.name]).prompt_tokens for n in nodes}
    assert served.pop(home) == sum(turn.prompt_tokens for turn in turns)
    assert list(served.values()) == [0]
