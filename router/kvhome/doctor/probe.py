"""Made-up prompts that no cache has seen, each answered with one token."""

import asyncio
import random
import time
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from kvhome.doctor.engines import Engine
from kvhome.engines.client import EngineError, Engines
from kvhome.engines.reading import ReplyReader
from kvhome.prompt.api import Api, Call

# Each is one token in the usual vocabularies.
WORDS = ("the", "and", "sun", "red", "dog", "cat", "map", "box", "key", "sea", "old", "run", "day")
# Several of the blocks of an engine or the chunks of a pool.
USUAL_TOKENS = 4096
MAX_TOKENS = 32_768
# A prompt leaves room in the context for a poor guess of its length, and in the cache for others.
CONTEXT_SHARE = 0.75
CACHE_SHARE = 1 / 3
ANSWER_SECONDS = 120


class Sample(NamedTuple):
    seconds: float
    prompt_tokens: int
    cached_tokens: int | None


@dataclass
class Probe:
    client: Engines
    engine: Engine
    tokens_per_word: float = 1.0
    # What an answer takes with nothing to compute.
    empty_seconds: float = 0.0

    @property
    def name(self) -> str:
        return self.engine.node.name

    async def calibrate(self) -> None:
        short, longer = await self.ask(self._of_words(16)), await self.ask(self._of_words(48))
        self.tokens_per_word = max(1.0, (longer.prompt_tokens - short.prompt_tokens) / 32)
        self.empty_seconds = min(short.seconds, longer.seconds)

    def usual_prompt(self) -> Call:
        wanted = max(USUAL_TOKENS, 2 * (self.engine.metrics.block_tokens or 0))
        return self.prompt(min(wanted, self.engine.context_tokens / 2))

    def prompt(self, tokens: float) -> Call:
        """Of about this many tokens, or as many as the engine can spare."""
        context, cache = self.engine.context_tokens, self.engine.node.cache.capacity_tokens
        tokens = min(tokens, MAX_TOKENS, context * CONTEXT_SHARE, cache * CACHE_SHARE)
        return self._of_words(int(tokens / self.tokens_per_word))

    async def ask(self, call: Call) -> Sample:
        """Raises `EngineError`."""
        node, reader, started = self.engine.node, ReplyReader(streamed=False), time.monotonic()
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                reader.feed(await self.client.read(node.url + call.api.path, call.body, node=node))
        except TimeoutError:
            raise EngineError(f"no answer to a prompt in {ANSWER_SECONDS} s") from None
        seconds = time.monotonic() - started
        reader.finish()
        if not reader.usage.prompt_tokens:
            raise EngineError("its answer has no usage")
        return Sample(seconds, reader.usage.prompt_tokens, reader.usage.cached_tokens)

    def _of_words(self, count: int) -> Call:
        text = " ".join(random.choices(WORDS, k=count))
        body = {"model": self.engine.model, "prompt": text, "max_tokens": 1}
        return Call(Api.COMPLETIONS, msgspec.json.encode(body))
