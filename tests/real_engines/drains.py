"""A conversation whose home is drained between two turns."""

from dataclasses import dataclass

from tests.real_engines.clients import CLIENTS, Conversation, Turn
from tests.real_engines.fleet import CHUNK_TOKENS, Counters
from tests.real_engines.replicas import running_replicas, succeeds

CHUNKS = 2


@dataclass
class Move:
    last_turn: Turn
    next_turn: Turn
    # What the new node counted until `drain --wait` returned, and then during the next turn.
    ahead: Counters
    during: Counters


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
