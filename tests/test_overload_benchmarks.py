"""The overload benchmarks' agents and arithmetic."""

import asyncio
from random import Random

from aiohttp import web

from benchmarks.overload.agents import MODEL, Load, Target, Turn, play, retry_seconds
from benchmarks.overload.figures import Figures, report
from harness.processes import until
from kvhome_workers.simulated.server import SimulatedEngine
from kvhome_workers.simulated.settings import EngineSettings


def test_a_turn_that_still_waits_at_the_end_counts_from_its_first_try():
    load = Load(warmup_seconds=10, seconds=20)
    turns = [
        Turn(1, 2, 3, prompt_tokens=100),
        Turn(4, refusals=3, failed=True),
        Turn(9, 11, 12, prompt_tokens=100, cached_tokens=80, refusals=1),
    ]
    figures = Figures.of(turns, load)
    assert figures == Figures(1 / 20, 0.8, 3, longest_wait_seconds=26, refusals=4, failed_turns=1)
    runs = {"kvhome": figures, "Stuck": Figures.of([Turn(17)], load)}
    assert "| Stuck | 0.00 | - | - | 13.0 s | 0 | 0 | - | 2.00 times |" in report(runs, load, "", 1)


def test_retries_honour_retry_after_and_otherwise_back_off():
    assert retry_seconds(0, {"Retry-After": "30"}, Random()) == 30
    assert 0.375 <= retry_seconds(0, {}, Random()) <= 0.5
    assert 6 <= retry_seconds(9, {}, Random()) <= 8


async def test_a_refused_turn_is_sent_again_and_the_next_one_hits_the_cache():
    load = Load(agents=1, prompt_tokens=1000, pause_seconds=0, warmup_seconds=0, seconds=100)
    turns, headers = [], []

    @web.middleware
    async def refuse_once(request, handler):
        first = not headers
        headers.extend(request.headers)
        return web.Response(status=429) if first else await handler(request)

    engine = SimulatedEngine(EngineSettings(model=(MODEL,)))
    engine.app.middlewares.append(refuse_once)
    async with engine:
        playing = asyncio.create_task(play(Target([engine.url]), load, turns))
        await until(lambda: len(turns) > 2)
        playing.cancel()
        await asyncio.wait([playing])
    assert [(turn.refusals, turn.failed) for turn in turns[:2]] == [(1, False), (0, False)]
    assert turns[0].cached_tokens == 0 < turns[1].cached_tokens
    assert not [name for name in headers if "session" in name.lower()]
