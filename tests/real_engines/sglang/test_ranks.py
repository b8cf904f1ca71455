"""One server with two data-parallel ranks, each of which has a cache of its own."""

import pytest
import pytest_asyncio

from harness.processes import until
from kvhome_workers.agent.events import Stored
from tests.real_engines.clients import CLIENTS, Conversation
from tests.real_engines.replicas import running_replicas
from tests.real_engines.sglang.admin import node_becomes
from tests.real_engines.sglang.engine import Engine
from tests.real_engines.sglang.events import following


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def engine():
    async with Engine(ranks=2, events_host="*") as engine:
        yield engine


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def router(engine, etcd):
    async with running_replicas([engine], etcd, "none") as (router, _):
        for rank in range(2):
            await node_becomes(router, f"{engine.name}@{rank}", lambda node: node["state"] == "up")
        yield router


@pytest.mark.parametrize("client", CLIENTS)
def test_turns_stay_on_their_rank_and_hit(router, client):
    """Left to itself SGLang takes its ranks in turn, so the second turn would miss."""
    conversation = Conversation(CLIENTS[client], seed=client)
    first, second = conversation.say(router, tokens=200), conversation.say(router, tokens=20)
    assert second.node == first.node
    assert second.cached_tokens >= first.prompt_tokens - 1


def test_new_conversations_use_both_ranks(engine, router):
    conversations = [Conversation(CLIENTS["chat-whole"], seed=f"spread {n}") for n in range(8)]
    homes = {conversation.say(router, tokens=100).node for conversation in conversations}
    assert homes == {f"{engine.name}@0", f"{engine.name}@1"}


async def test_events_of_a_turn_come_from_the_rank_that_the_router_names(engine, router):
    turn = Conversation(CLIENTS["chat-whole"], seed="events").say(router, tokens=777)
    home = int(turn.node.removeprefix(f"{engine.name}@"))
    async with following(engine) as heard:
        await until(lambda: all(heard) and longest_store(heard[home]) > 700)
    assert longest_store(heard[1 - home]) < 700


def longest_store(events):
    return max(len(event.hashes) for event in events if isinstance(event, Stored))
