"""The overload benchmarks' agents and arithmetic."""

import asyncio
import math
from random import Random

from aiohttp import web
from pytest import approx

from benchmarks.overload.agents import MODEL, Load, Target, Turn, play, retry_seconds
from benchmarks.overload.figures import Figures, p95_wait_seconds, report
from benchmarks.overload.programs import cost_models
from benchmarks.overload_programs import compare
from harness.processes import until
from kvhome_workers.simulated.costs import prefill_seconds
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


def test_a_percentile_counts_turns_that_still_wait_and_takes_an_error_for_an_endless_wait():
    load = Load(warmup_seconds=10, seconds=20)
    in_warmup, quick = Turn(0, 9, 9), [Turn(12, 13, 14)] * 9
    assert p95_wait_seconds([in_warmup], load) is None
    assert p95_wait_seconds([in_warmup, *quick], load) == 1
    assert p95_wait_seconds([*quick, Turn(5)], load) == 25
    assert p95_wait_seconds([*quick, Turn(12, 13, 14, failed=True)], load) == math.inf


def test_each_kind_of_request_is_reported_apart():
    load = Load(warmup_seconds=0, seconds=10)
    agent, question = Turn(0, 2, 3, 100, 90), Turn(1, 8, 9, 100, kind="question")
    _, theirs = compare({"kvhome": [agent, agent], "Other": [agent, question]}, load)
    assert theirs == ["Other", "0.10", "90%", "2.00 times", "2.00 s", "-", "7.00 s", "7.0 s", "0"]


def test_vllm_router_is_told_what_a_prefill_really_costs():
    settings = EngineSettings(prefill_tokens_per_second=3_000)
    model, thousands = cost_models(settings)["prefill_cost_model"], 50
    told_seconds = (
        model["intercept_seconds"]
        + model["linear_seconds_per_1k_tokens"] * thousands
        + model["quadratic_seconds_per_1k_tokens_squared"] * thousands**2
    )
    assert told_seconds == approx(prefill_seconds(settings, 0, 50_000))


async def test_chats_and_questions_arrive_and_only_the_chosen_kinds_send_ids():
    rates = {"chats_per_second": 20, "questions_per_second": 20}
    load = Load(agents=1, prompt_tokens=1000, warmup_seconds=0, seconds=100, **rates)
    turns, ids = [], set()

    @web.middleware
    async def note_id(request, handler):
        ids.add(request.headers.get("x-id"))
        return await handler(request)

    def served_kinds():
        return {turn.kind for turn in turns if turn.ended_seconds}

    engine = SimulatedEngine(EngineSettings(model=(MODEL,), speed=100))
    engine.app.middlewares.append(note_id)
    async with engine:
        target = Target([engine.url], "x-id", kinds_with_ids=["agent"])
        playing = asyncio.create_task(play(target, load, turns))
        await until(lambda: served_kinds() == {"agent", "chat", "question"})
        playing.cancel()
        await asyncio.wait([playing])
    assert None in ids
    assert all(each.startswith("0-") for each in ids - {None})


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
