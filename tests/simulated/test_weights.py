"""What a reply depends on, and what a pool takes for the same KV."""

import json
import math
import statistics

import pytest
from pytest import approx

from kvhome.errors import UserError
from kvhome_workers.simulated.pool import SharedPool
from kvhome_workers.simulated.pool_directory import DirectoryPool
from kvhome_workers.simulated.settings import EngineSettings

PROMPT = "word" * 1000
DIALECTS = pytest.mark.parametrize("dialect", ["vllm", "sglang"])


async def choice(client, **body):
    reply = await client.post("/v1/completions", **{"prompt": PROMPT} | body)
    return reply["choices"][0]


async def text(client, **body):
    return (await choice(client, **body))["text"]


async def streamed(client, **body):
    response = await client.http.post("/v1/completions", json={"stream": True} | body)
    lines = (await response.text()).splitlines()
    return [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]


async def test_words_depend_on_the_weights_and_the_adapter_but_not_the_salt(start):
    first, twin, other = await start(lora=("sql",)), await start(), await start(weights="new")
    assert await text(first) == await text(twin, cache_salt="x")
    assert len({await text(first), await text(first, model="sql"), await text(other)}) == 3


@DIALECTS
async def test_logprobs_are_a_distribution_that_the_weights_fix(start, dialect):
    first, twin = await start(dialect=dialect), await start(dialect=dialect)
    other = await start(dialect=dialect, weights="new")
    whole = await choice(first, logprobs=20, max_tokens=3)
    scores = whole["logprobs"]
    assert "".join(scores["tokens"]) == whole["text"]
    for token, value, top in zip(
        scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True
    ):
        assert top[token] == value == max(top.values())
        assert sum(map(math.exp, top.values())) == approx(1)
    assert (await choice(twin, logprobs=20, max_tokens=3))["logprobs"] == scores
    changed = (await choice(other, logprobs=20, max_tokens=3))["logprobs"]
    assert changed["token_logprobs"] != scores["token_logprobs"]
    chunks = await streamed(first, prompt=PROMPT, logprobs=5, max_tokens=3)
    assert [c["logprobs"]["token_logprobs"][0] for c in chunks] == scores["token_logprobs"]
    assert [len(c["logprobs"]["top_logprobs"][0]) for c in chunks] == [5, 5, 5]


@DIALECTS
async def test_echo_scores_the_prompt_too(start, dialect):
    client = await start(dialect=dialect)
    echoed = await choice(client, prompt="one two six ", echo=True, logprobs=1, max_tokens=1)
    assert echoed["text"] == "one two six " + await text(
        client, prompt="one two six ", max_tokens=1
    )
    assert echoed["logprobs"]["tokens"][:3] == ["one ", "two ", "six "]
    first, *others = echoed["logprobs"]["token_logprobs"]
    assert first is None
    assert [value < 0 for value in others] == [True] * 3


async def test_logprobs_can_be_noisy_or_absent(start):
    exact, noisy = await start(), await start(logprob_noise=0.01)
    scores = [(await choice(c, logprobs=0, max_tokens=500))["logprobs"] for c in (exact, noisy)]
    errors = [a - b for a, b in zip(*(s["token_logprobs"] for s in scores), strict=True)]
    assert statistics.stdev(errors) == approx(0.01, rel=0.3)
    assert (await choice(exact))["logprobs"] is None
    assert (await choice(await start(logprobs=False), logprobs=5))["logprobs"] is None
    with pytest.raises(UserError, match="--logprob-noise must be 0 or more"):
        EngineSettings(logprob_noise=-1)


@DIALECTS
async def test_an_engine_can_ignore_salts_and_name_another_owner(start, dialect):
    client = await start(dialect=dialect, ignore_salt=True, owned_by="llamacpp")
    assert [await client.cached(PROMPT, cache_salt=salt) for salt in "ab"] == [0, 960]
    assert (await client.get("/v1/models"))["data"][0]["owned_by"] == "llamacpp"


@pytest.mark.parametrize(("writer", "reader"), [("sim", "sql"), ("sql", "sim")])
async def test_a_pool_gives_one_adapter_the_kv_of_another_unless_salts_differ(
    start, writer, reader
):
    alone, pooled = await start(lora=("sql",)), await start(SharedPool(), lora=("sql",))
    assert [await alone.cached(PROMPT, model=name) for name in (writer, reader)] == [0, 0]
    right = await text(alone, model=reader)
    await text(pooled, model=writer)
    chunks = await streamed(pooled, prompt=PROMPT, model=reader)
    wrong = "".join(chunk["text"] for chunk in chunks)
    assert wrong != right
    assert await text(pooled, model=reader) == wrong  # It now comes from the engine's own cache.
    assert await text(pooled, model=reader, cache_salt="own") == right
    assert await text(pooled, model=writer) == await text(alone, model=writer)


@pytest.mark.parametrize("prefetched", [False, True])
async def test_a_pool_gives_new_weights_the_kv_of_the_old(start, tmp_path, prefetched):
    pools = [DirectoryPool(tmp_path, 10**6) for _ in range(4)]
    old, twin = await start(pools[0]), await start(pools[1])
    new, later = await start(pools[2], weights="new"), await start(pools[3], weights="new")
    assert await text(old) == await text(twin)
    assert twin.engine.ranks[0].model.counters.pool_tokens == 960
    if prefetched:
        ids = (await new.post("/tokenize", prompt=PROMPT))["tokens"]
        await new.post("/cache/prefetches", model_name="/models/sim", world_size=1, token_ids=ids)
    right = await text(await start(weights="new"))
    assert await text(new) != right
    assert await text(later) != right
    for pool in pools:
        pool.close()


@pytest.mark.parametrize(("pool", "asked_tokens"), [(None, 0), (SharedPool, 1000 + 40)])
async def test_only_an_engine_with_a_pool_asks_a_connector(start, pool, asked_tokens):
    client = await start(pool and pool())
    assert [await client.cached(PROMPT) for _ in range(2)] == [0, 960]
    metrics = await (await client.http.get("/metrics")).text()
    name = 'vllm:external_prefix_cache_queries_total{engine="0",model_name="sim"}'
    assert f"{name} {asked_tokens}.0" in metrics
