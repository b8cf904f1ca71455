"""A drain has the pool load a conversation's new node before its next turn."""

from dataclasses import dataclass

import pytest

from tests.real_engines.clients import CLIENTS, Conversation, Turn
from tests.real_engines.fleet import BLOCK_TOKENS, CHUNK_TOKENS, Counters
from tests.real_engines.replicas import running_replicas
from tests.support.processes import kvhome

CHUNKS = 2
# Each API renders its own prompt, so each is carried once.
CARRIED = ["chat-whole", *(name for name in CLIENTS if name.endswith("streamed"))]


@dataclass
class Move:
    last_turn: Turn
    next_turn: Turn
    # What the new node counted until `drain --wait` returned, and then during the next turn.
    ahead: Counters
    during: Counters


async def succeeds(*arguments):
    result = await kvhome(*arguments)
    assert result.returncode == 0, result.stdout + result.stderr


async def drain_midway(nodes, etcd, pool, client):
    """One replica serves the last turn. The other is told to drain, and serves the next."""
    conversation = Conversation(CLIENTS[client], seed=f"{pool} {client}")
    async with running_replicas(nodes, etcd, pool) as (first, second):
        conversation.say(first, tokens=(CHUNKS - 1) * CHUNK_TOKENS)
        last_turn = conversation.say(second, tokens=CHUNK_TOKENS)
        [new] = [node for node in nodes if node.name != last_turn.node]

        before = await new.counters()
        await succeeds("drain", last_turn.node, "--wait", "--admin", first.admin_url)
        drained = await new.counters()
        next_turn = conversation.say(first, tokens=40)
        move = Move(last_turn, next_turn, drained - before, await new.counters() - drained)
        print(f"\n{pool} {client}: {last_turn}, drain, {next_turn}")
        print(f"  ahead of the turn: {move.ahead}\n  during the turn:   {move.during}")
        assert next_turn.node == new.name

        await succeeds("undrain", last_turn.node, "--admin", first.admin_url)
        assert conversation.say(second, tokens=10).node == new.name
    return move


@pytest.mark.parametrize("client", CARRIED)
async def test_lmcache_fills_the_new_nodes_memory_before_the_turn(nodes, etcd, client):
    move = await drain_midway(nodes, etcd, "lmcache", client)

    assert move.ahead == Counters(host_memory_chunks=CHUNKS)
    assert move.next_turn.cached_tokens == move.during.pool_hit_tokens == CHUNKS * CHUNK_TOKENS


@pytest.mark.parametrize("client", CARRIED)
async def test_warmup_fills_the_new_engines_cache_before_the_turn(nodes, etcd, client):
    move = await drain_midway(nodes, etcd, "warmup", client)

    assert move.ahead.prompt_tokens == move.last_turn.prompt_tokens
    assert move.ahead.pool_hit_tokens == CHUNKS * CHUNK_TOKENS
    assert move.next_turn.cached_tokens == move.during.local_hit_tokens
    assert move.next_turn.cached_tokens > move.last_turn.prompt_tokens - BLOCK_TOKENS
