"""Plays prompts of token ids, which mean the same to a real engine and to a simulated one."""

import random

import aiohttp

REPLY_TOKEN = 260  # A real engine is allowed no other, so that the next prompt can quote its reply.


def text(name, tokens):
    return random.Random(name).choices(range(1_000, 40_000), k=tokens)


async def forget(url):
    async with aiohttp.request("POST", f"{url}/reset_prefix_cache", raise_for_status=True) as reply:
        assert (await reply.json())["success"]


async def cached(url, prompt, reply_tokens=1):
    body = {"prompt": prompt, "max_tokens": reply_tokens, "allowed_token_ids": [REPLY_TOKEN]}
    async with aiohttp.request("POST", f"{url}/v1/completions", json=body) as reply:
        assert reply.ok, await reply.text()
        details = (await reply.json())["usage"]["prompt_tokens_details"]
    return details["cached_tokens"] if details else 0


async def play(url, prompts):
    """The cached tokens of each prompt, from an empty cache."""
    await forget(url)
    return [await cached(url, prompt) for prompt in prompts]


def turns(name, first_tokens, step_tokens, count):
    """The prompts of a session, each of which extends the last."""
    whole = text(name, first_tokens + step_tokens * count)
    return [whole[: first_tokens + step_tokens * turn] for turn in range(count)]


async def held_tokens(url, sessions):
    """Plays sessions one after another, and adds up those that the cache then still holds.

    The newest is asked for first, so that asking can evict only sessions that are older.
    """
    await play(url, [prompt for session in sessions for prompt in session])
    whole_hit = await cached(url, sessions[-1][-1])
    assert whole_hit
    for held, (*_, last) in enumerate(reversed(sessions[:-1]), 1):
        if await cached(url, last) < whole_hit:
            return held * len(last)
    raise AssertionError("the sessions did not fill the cache")
