"""Spoilt prefixes on real engines, with a template that has tools and the system prompt first."""

import secrets
from typing import NamedTuple

import pytest

from tests.real_engines.fleet import MODEL
from tests.real_engines.split.front import fronting
from tests.real_engines.split.pairs import on
from tests.simulated.legs import send
from tests.support.spoilers import CHAT_APIS, REPAIRS, WAYS, Agent

pytestmark = on("nixl", "sglang")
REPAIR_FLAGS = [
    f"--{name.replace('_', '-')}={value}" for name, values in REPAIRS.items() for value in values
]
TURNS = 3
# What an engine does by itself, where that is anything but losing the prefix.
KEEPS_THE_PREFIX = {
    "nixl": {(api, "billing-line") for api in CHAT_APIS},
    "sglang": {("messages", "system-messages")},
}
REFUSES = {
    "nixl": {("chat", "system-messages"), ("responses", "system-messages")},
    "sglang": {("chat", "system-messages")},
}


class Played(NamedTuple):
    """Of the turns after the first, by the engine's own counts."""

    hit_rate: float
    prompt_tokens: int


def agent(api, way):
    """Only the one whose clock runs has a line for it, so a clean one has nothing to repair."""
    sizes = {"system_bytes": 60, "turn_bytes": 30, "task_bytes": 700}
    return Agent(api, way, **sizes, model=MODEL, name="Al", has_clock=way == "volatile-line")


async def play(front, api, way=None):
    """All say the same words, and a salt keeps each from the others' blocks."""
    # With one token, no word that the model happens to choose is cached for the next turn.
    limit = "max_output_tokens" if api == "responses" else "max_tokens"
    one, fields = agent(api, way), {"cache_salt": secrets.token_hex(), limit: 1}
    _, *turns = [(await front.ask(one.path, one.next_body() | fields))[1] for _ in range(TURNS)]
    prompt_tokens = sum(turn.prompt_tokens for turn in turns)
    return Played(sum(turn.cache_read_tokens or 0 for turn in turns) / prompt_tokens, prompt_tokens)


@pytest.mark.timeout(900, func_only=True)
@pytest.mark.parametrize("api", CHAT_APIS)
async def test_repairs_give_a_spoilt_conversation_the_hits_of_a_clean_one(pair, api):
    async with (
        fronting([pair.whole], "--keep-billing-line") as plain,
        fronting([pair.whole], *REPAIR_FLAGS) as repairing,
    ):
        clean = await play(plain, api)
        print(f"\n{api}: clean {clean.hit_rate:.0%}", end="")
        assert clean.hit_rate > 0.8
        assert await play(repairing, api) == clean
        for way in WAYS:
            repaired = await play(repairing, api, way)
            print(f"\n  {way}: repaired {repaired.hit_rate:.0%}", end="")
            assert repaired.hit_rate >= 0.9 * clean.hit_rate, way
            # The engine has rendered every tool, call and result, and the lines that were moved.
            assert repaired.prompt_tokens >= clean.prompt_tokens, way
        for way in WAYS:
            if (api, way) in REFUSES[pair.handoff]:
                spoilt = agent(api, way)
                assert (await send(plain.http, spoilt.path, spoilt.next_body())).status == 400
                continue
            rate = (await play(plain, api, way)).hit_rate
            print(f"\n  {way}: as sent {rate:.0%}", end="")
            keeps = (api, way) in KEEPS_THE_PREFIX[pair.handoff]
            assert rate >= 0.9 * clean.hit_rate if keeps else rate < 0.7 * clean.hit_rate, way
