"""Conversations that add a little on each turn, while cold prompts arrive beside them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from random import Random

from benchmarks.live_fleet import play
from kvhome_loadtest.report.result import Result
from kvhome_loadtest.workloads.prompt import Part, PartKind, Prompt
from kvhome_loadtest.workloads.session import Session, Turn


@dataclass(frozen=True, kw_only=True)
class WarmAndCold:
    sessions: int
    session_tokens: int
    turn_tokens: int
    output_tokens: int
    cold_tokens: int
    cold_every_seconds: float
    cold_from_seconds: float = 0
    seconds: float
    seed: int
    model: str = "sim"

    async def through(self, routers: Sequence[str]) -> list[Result]:
        warm, cold = self._sessions()
        return await play(routers, _by_start(warm + cold), self.model)

    async def sticky(self, engines: Sequence[str]) -> list[Result]:
        """Sticky at its best: sessions dealt out evenly, and no router in the way."""
        (warm, cold), count = self._sessions(), len(engines)
        plays = (
            play([url], _by_start(warm[node::count] + cold[node::count]), self.model)
            for node, url in enumerate(engines)
        )
        return list(chain(*await asyncio.gather(*plays)))

    def _sessions(self) -> tuple[list[Session], list[Session]]:
        random = Random(self.seed)

        def part(kind: PartKind, tokens: int) -> Part:
            return Part(kind, random.getrandbits(62), tokens)

        warm = []
        for number in range(self.sessions):
            name, prompt = (
                f"warm-{number}",
                Prompt().then([part(PartKind.USER, self.session_tokens)]),
            )
            turns = [Turn(name, prompt, self.output_tokens, first=True)]
            while sum(turn.pause_seconds for turn in turns) < self.seconds:
                prompt = prompt.then(
                    [part(PartKind.ANSWER, 20), part(PartKind.USER, self.turn_tokens)]
                )
                turns.append(Turn(name, prompt, self.output_tokens, random.uniform(1, 3)))
            warm.append(Session(name, turns, number / 4))
        cold = []
        cold_prompts = int((self.seconds - self.cold_from_seconds) / self.cold_every_seconds)
        for number in range(cold_prompts):
            name, prompt = f"cold-{number}", Prompt().then([part(PartKind.USER, self.cold_tokens)])
            delay_seconds = (number + random.random()) * self.cold_every_seconds
            turn = Turn(name, prompt, self.output_tokens, first=True)
            cold.append(Session(name, [turn], self.cold_from_seconds + delay_seconds))
        return warm, cold


def _by_start(sessions: list[Session]) -> list[Session]:
    return sorted(sessions, key=lambda session: session.start_seconds or 0)
