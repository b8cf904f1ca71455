"""A drain has the pool load a conversation's new node before its next turn."""

import pytest

from tests.real_engines.clients import CLIENTS
from tests.real_engines.drains import CHUNKS, drain_midway
from tests.real_engines.fleet import BLOCK_TOKENS, CHUNK_TOKENS, Counters

# Each API renders its own prompt, so each is carried once.
CARRIED = ["chat-whole", *(name for name in CLIENTS if name.endswith("streamed"))]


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
