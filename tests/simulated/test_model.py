import math
import random

import pytest
from pytest import approx

from kvhome_workers.simulated.blocks import Prompt
from kvhome_workers.simulated.model import EngineModel
from kvhome_workers.simulated.pool import SharedPool
from kvhome_workers.simulated.settings import EngineSettings
from tests.simulated.prompts import related_prompts


def engine(pool=None, **settings):
    return EngineModel(EngineSettings(**settings), pool)


def prompt(tokens, scope="a"):
    return Prompt(tokens, range(tokens // 64), scope)


def drain(model):
    events = []
    while model.wake_at < math.inf:
        events += model.advance(model.wake_at)
    return events


def run(model, request, now, output_tokens=1):
    job = model.submit(request, output_tokens, now)
    drain(model)
    return job


def pool_with(request):
    run(engine(pool := SharedPool()), request, 0)
    return pool


def test_cold_prompt_costs_more_the_deeper_it_goes():
    assert run(engine(), prompt(100_000), 0).first_token_at == approx(10 * 1.25)


@pytest.mark.parametrize(("tokens", "cached"), [(64, 0), (65, 64), (640, 576), (700, 640)])
def test_repeat_hits_whole_blocks_and_recomputes_a_token(tokens, cached):
    model = engine()
    run(model, prompt(tokens), 0)
    assert run(model, prompt(tokens), 10).cached_tokens == cached
    assert run(model, prompt(tokens, scope="b"), 20).cached_tokens == 0


@pytest.mark.parametrize(("scheduling", "low", "high"), [("fcfs", 11, 12), ("interleaved", 0, 0.4)])
def test_small_prompt_waits_for_a_big_one_only_in_order_of_arrival(scheduling, low, high):
    model = engine(scheduling=scheduling)
    big = model.submit(prompt(100_000), 1, 0)
    small = run(model, prompt(500, "b"), 1.05)
    assert low < small.first_token_at - 1.05 < high
    assert max(big.first_token_at, small.first_token_at) == approx(12.55, abs=0.001)


def test_queued_request_hits_what_the_one_ahead_computed():
    model = engine()
    model.submit(prompt(6400), 1, 0)
    assert run(model, prompt(7000), 0).cached_tokens >= 6400 - 2000  # all but the shared step


def test_request_that_does_not_fit_waits_for_a_running_one_to_end():
    model = engine(cache_tokens=6400)
    first = model.submit(prompt(4000), 100, 0)
    second = model.submit(prompt(4000, "b"), 1, 0)
    model.advance(1)
    assert (model.running_requests, model.waiting_requests) == (1, 1)
    drain(model)
    assert second.first_token_at == approx(first.ended_at + 0.404)
    with pytest.raises(ValueError, match="never fit"):
        model.submit(prompt(6400), 1, 100)


def test_aborted_prefill_keeps_its_blocks_and_frees_the_queue():
    model = engine()
    big = model.submit(prompt(100_000), 1, 0)
    small = model.submit(prompt(500, "b"), 1, 0)
    model.abort(big, 1.1)
    assert [event.job for event in drain(model)] == [small, small]
    assert small.first_token_at == approx(1.25, abs=0.01)
    assert model.storage.cached_tokens(prompt(100_000)) == approx(9760, abs=64)


def test_loads_from_the_pool_share_one_link_and_use_no_compute():
    pool = pool_with(prompt(64_001))
    run(engine(pool), prompt(64_001, "b"), 0)
    model = engine(pool)
    jobs = [model.submit(prompt(64_001, scope), 1, 0) for scope in "ab"]
    cold = run(model, prompt(1000, "c"), 0)
    assert [job.first_token_at for job in (*jobs, cold)] == approx([0.64, 1.28, 0.1], abs=0.001)
    assert [job.pool_tokens for job in jobs] == [64_000, 64_000]


def test_prefetch_makes_the_next_turn_a_local_hit():
    model = engine(pool_with(prompt(64_000)))
    load = model.prefetch(prompt(70_000), 0)
    assert (load.blocks, load.done_at) == (1000, approx(0.64))
    job = run(model, prompt(64_001), 1)
    assert (job.local_tokens, model.counters.prefetched_tokens) == (64_000, 64_000)
    assert job.first_token_at == approx(1, abs=0.001)


def test_request_that_races_its_prefetch_is_loaded_once():
    model = engine(pool_with(prompt(64_000)))
    model.prefetch(prompt(64_000), 0)
    assert run(model, prompt(64_001), 0.1).first_token_at == approx(0.64, abs=0.001)


def test_restart_cuts_requests_and_empties_the_cache_but_not_the_pool():
    model = engine(SharedPool())
    job = model.submit(prompt(1000), 1000, 0)
    assert model.restart(1) == [job]
    assert job.phase == "aborted"
    again = run(model, prompt(1000), 2)
    assert (again.local_tokens, again.pool_tokens) == (0, 960)


def step_by_step(requests):
    """First-token and end times of unrelated one-chunk prompts, taking every decode step."""
    now, waiting, made, times = 0, list(enumerate(requests)), {}, {}
    while waiting or made:
        now = now if made else max(now, waiting[0][1][0])
        arrived = [(index, tokens) for index, (at, tokens, _) in waiting if at <= now]
        del waiting[: len(arrived)]
        if made:
            context = sum(requests[index][1] + count for index, count in made.items())
            now += 0.012 + 0.00015 * len(made) + 0.008 * context / 1e6
        now += sum(tokens / 10_000 * (1 + tokens / 2 / 200_000) for _, tokens in arrived)
        made = {index: count + 1 for index, count in made.items()}
        for index, _ in arrived:
            made[index], times[index] = 1, [now]
        for index in [index for index, count in made.items() if count == requests[index][2]]:
            times[index].append(now)
            del made[index]
    return [at for index in sorted(times) for at in times[index]]


@pytest.mark.parametrize("seed", range(10))
def test_skipped_decode_steps_take_as_long_as_real_ones(seed):
    rng = random.Random(seed)
    requests = sorted(
        (rng.uniform(0, 30), rng.randint(1, 300), rng.choice([1, 2, rng.randint(3, 900)]))
        for _ in range(40)
    )
    model = engine()
    jobs = [model.submit(prompt(tokens, at), output, at) for at, tokens, output in requests]
    drain(model)
    times = [at for job in jobs for at in (job.first_token_at, job.ended_at)]
    assert times == approx(step_by_step(requests), rel=1e-9)


@pytest.mark.parametrize("scheduling", ["fcfs", "interleaved"])
@pytest.mark.parametrize(
    "cache",
    [
        {},
        {"host_cache_tokens": 40_000},
        {"cache_kind": "linear"},
        {"cache_kind": "window", "host_cache_tokens": 40_000},
    ],
)
@pytest.mark.parametrize("seed", range(15))
def test_blocks_tokens_and_requests_are_conserved_through_aborts_and_restarts(
    seed, cache, scheduling
):
    rng = random.Random(seed)
    prompts, pool = related_prompts(rng, 40, 640), SharedPool(60_000)
    settings = {"block_size": 640, "cache_tokens": 25_600, "load_tokens_per_second": 20_000}
    model = engine(pool, scheduling=scheduling, **settings, **cache)
    jobs, events, now = [], [], 0
    for _ in range(400):
        now += rng.expovariate(4)
        action = rng.random()
        if action < 0.6:
            jobs.append(model.submit(rng.choice(prompts), rng.randint(1, 60), now))
        elif action < 0.85 and jobs:
            model.abort(rng.choice(jobs[-6:]), now)
        elif action < 0.99:
            model.prefetch(rng.choice(prompts), now)
        else:
            model.restart(now)
        events += model.advance(now)
        cache = model.storage.cache
        assert 0 <= cache.pinned_blocks <= cache.capacity_blocks - cache.idle_blocks
        live = sum(job.phase not in ("done", "aborted") for job in jobs)
        assert model.running_requests + model.waiting_requests == live
    events += drain(model)

    counters, started = model.counters, [e.job for e in events if e.kind == "first_token"]
    assert model.storage.cache.pinned_blocks == 0
    assert [event.at for event in events] == sorted(event.at for event in events)
    assert counters.finished_requests == sum(event.kind == "done" for event in events)
    assert counters.finished_requests + counters.aborted_requests == len(jobs)
    assert counters.prompt_tokens == sum(job.prompt.tokens for job in started)
    sources = counters.computed_tokens, counters.local_tokens, counters.pool_tokens
    assert sum(sources) == counters.prompt_tokens and all(sources)
    assert all(job.local_tokens >= 0 and job.cached_tokens < job.prompt.tokens for job in started)
    assert all(0 < job.generated_tokens <= job.output_tokens for job in started)
    # Nothing of the past is left in the cost of a step.
    last = run(model, Prompt(1000, [], "new"), 1e4, output_tokens=2)
    assert last.ended_at - last.first_token_at == approx(0.01215 + 1001 * 8e-9, abs=1e-10)
