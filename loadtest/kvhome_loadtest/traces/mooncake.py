"""Mooncake's format: one request a line, with its time and an id for each 512-token block."""

from msgspec import Struct

from kvhome_loadtest.traces.fields import PromptTokens, Time, Tokens
from kvhome_loadtest.workloads.prompt import Kind, Part, Prompt
from kvhome_loadtest.workloads.session import Session, Turn

BLOCK_TOKENS = 512
DISORDER_SECONDS = 1  # logs are a little out of order; more would be replayed as a burst


class Request(Struct):
    timestamp: Time  # milliseconds
    input_length: PromptTokens
    output_length: Tokens
    hash_ids: list[int]

    def __post_init__(self) -> None:
        if len(self.hash_ids) != (blocks := -(-self.input_length // BLOCK_TOKENS)):
            raise ValueError(
                f"{self.input_length} tokens need {blocks} `hash_ids`, not {len(self.hash_ids)}"
            )


class Arrivals:
    """One file's requests, each a session of one turn that starts at its own time."""

    def __init__(self, scope: int, start_seconds: float) -> None:
        self.latest_seconds = self._start_seconds = start_seconds
        self._scope = scope
        self._first_ms: float | None = None
        self._conversations: dict[int, str] = {}  # by the last whole block of a request

    def session(self, name: str, request: Request) -> Session:
        if self._first_ms is None:
            self._first_ms = request.timestamp
        due_seconds = self._start_seconds + (request.timestamp - self._first_ms) / 1000
        if due_seconds < self.latest_seconds - DISORDER_SECONDS:
            raise ValueError("`timestamp` goes back in time; sort the lines by it")
        self.latest_seconds = max(self.latest_seconds, due_seconds)
        starts = range(0, request.input_length, BLOCK_TOKENS)
        prompt = Prompt(scope=self._scope).then(
            Part(Kind.DOCUMENT, block, min(BLOCK_TOKENS, request.input_length - start))
            for block, start in zip(request.hash_ids, starts, strict=True)
        )
        # There are no session ids, so for the report a request continues the one whose whole
        # blocks it repeats. The first block is a system prompt that strangers share.
        whole = request.hash_ids[1 : request.input_length // BLOCK_TOKENS]
        known = next(filter(None, map(self._conversations.get, reversed(whole))), None)
        if whole:
            self._conversations[whole[-1]] = known or name
        turn = Turn(known or name, prompt, max(1, request.output_length), first=not known)
        return Session(name, [turn], self.latest_seconds, has_ids=False)
