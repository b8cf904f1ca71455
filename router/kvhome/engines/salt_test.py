"""Tests whether an engine honours `cache_salt`: one prompt under one salt, then under another."""

import asyncio
import random
from contextlib import suppress

from kvhome.engines.client import EngineError, Engines
from kvhome.engines.dialects import DIALECTS
from kvhome.engines.own_requests import ask_for_token, new_salt
from kvhome.engines.reading import ReplyReader
from kvhome.placement.isolation import Isolation
from kvhome.placement.node import Node
from kvhome.prompt.api import Api

# Each is one token in the usual vocabularies.
WORDS = ("the", "and", "sun", "red", "dog", "cat", "map", "box", "key", "sea", "old", "run", "day")
# More than one of LMCache's chunks, so that a pool which ignores the salt shows too.
MIN_WORDS = 400
# A prompt counts as cached from this share. Less may be the chat template, which all prompts have.
HIT_SHARE = 1 / 3
# An engine with a long queue may take this long over the whole test.
TEST_SECONDS = 30


async def try_salts(engines: Engines, node: Node, block_tokens: int | None) -> Isolation:
    """Each API is tried, since some versions of engines pass the salt on only on some."""
    # For each API that the engine serves, whether it kept a prompt to its salt. None if not known.
    kept: dict[Api, bool | None] = dict.fromkeys(Api)
    model = next(iter(node.models or ()), None)
    with suppress(EngineError, TimeoutError):
        async with asyncio.timeout(TEST_SECONDS):
            for api in Api if model else ():
                words = min(max(MIN_WORDS, 2 * (block_tokens or 0)), node.context_tokens(model) / 2)
                try:
                    kept[api] = await _keeps_apart(engines, node, api, str(model), int(words))
                except EngineError as error:
                    if error.status not in (404, 405, 501):
                        continue
                    del kept[api]
                if kept.get(api) is False:
                    return Isolation.IGNORED
    if kept and all(kept.values()):
        return Isolation.HONOURED
    is_known = any(node.engine == dialect.name for dialect in DIALECTS)
    return Isolation.TRUSTED if is_known else Isolation.UNKNOWN


async def _keeps_apart(
    engines: Engines, node: Node, api: Api, model: str, words: int
) -> bool | None:
    text = " ".join(random.choices(WORDS, k=words))
    prompts: dict[Api, dict[str, object]] = {
        Api.COMPLETIONS: {"prompt": text},
        Api.RESPONSES: {"input": text},
    }
    prompt = prompts.get(api, {"messages": [{"role": "user", "content": text}]})

    async def hits(salt: str) -> bool:
        fields = {"model": model, **prompt, "cache_salt": salt}
        reader = ReplyReader(streamed=False)
        reader.feed(await ask_for_token(engines, node, api, fields))
        reader.finish()
        return (reader.usage.cached_tokens or 0) > HIT_SHARE * words

    first_salt = new_salt()
    await hits(first_salt)
    hits_under_same_salt = await hits(first_salt)
    if await hits(new_salt()):
        return False
    return True if hits_under_same_salt else None
