"""What the other tests take for granted of the engines, shown with no router in between."""

import openai
import pytest

from harness.processes import until
from tests.real_engines.clients import CLIENTS, Conversation, Door
from tests.real_engines.fleet import CHUNK_TOKENS


async def test_prefix_computed_on_one_engine_comes_from_the_pool_on_the_other(nodes):
    first, second = nodes
    conversation = Conversation(CLIENTS["chat-whole"], seed="no router")
    cold = conversation.say(Door(first.url, first.key), tokens=2 * CHUNK_TOKENS)
    await until(first.has_shared_its_chunks)
    before = await second.counters()

    warm = conversation.say(Door(second.url, second.key), tokens=20)

    print(f"\nno router: {warm.cached_tokens}/{warm.prompt_tokens} cached on the other engine")
    assert cold.cached_tokens == 0
    assert warm.cached_tokens == 2 * CHUNK_TOKENS
    assert (await second.counters() - before).pool_hit_tokens == 2 * CHUNK_TOKENS


def test_engine_refuses_a_wrong_key(nodes):
    conversation = Conversation(CLIENTS["chat-whole"], seed="wrong key")
    with pytest.raises(openai.AuthenticationError):
        conversation.say(Door(nodes[0].url, "wrong"), tokens=1)
