"""Replays requests recorded from vLLM 0.32.0 and LMCache 0.5.7, and compares the answers."""

import json

import anthropic
import openai
import pytest

from harness.processes import until
from kvhome_workers.simulated.pool import SharedPool
from tests.simulated.recordings import VLLM_FILE, events, recorded, replay, shape

RECORDED = recorded(VLLM_FILE)
QUESTION = [{"role": "user", "content": "Why is the sky blue? " * 50}]


async def like_the_recorded_engine(start, name):
    natural_tokens = 7 if name.startswith("responses") else 100  # those replies ended by themselves
    return await start(
        model=("smol",),
        block_size=32,
        max_model_len=4096,
        max_output_tokens=natural_tokens,
        render=name != "error_render_disabled",
    )


@pytest.mark.parametrize("name", [name for name in RECORDED if not name.startswith("lmcache")])
async def test_answer_has_the_keys_and_events_of_the_recorded_one(start, name):
    record = RECORDED[name]
    text = await replay(await like_the_recorded_engine(start, name), record)
    if "text" in record:
        assert events(text) == events(record["text"])
    elif name.startswith("error") and name != "error_bad_json":
        assert json.loads(text) == record["json"]
    else:
        assert shape(json.loads(text)) == shape(record["json"])


async def test_prefetch_answers_as_lmcache_does_and_warms_the_node(start):
    pool = SharedPool()
    old, new = await start(pool), await start(pool)
    await old.post("/v1/chat/completions", messages=QUESTION, cache_salt="t1")
    ids = (await new.post("/v1/chat/completions/render", messages=QUESTION))["token_ids"]
    [layout] = (await new.get("/status"))["non_cuda_context_meta"].values()
    body = {"model_name": layout["model_name"], "world_size": 1, "token_ids": ids}

    async def found_keys(**changes):
        submitted = await new.post("/cache/prefetches", **body | changes)
        assert shape(submitted) == shape(RECORDED["lmcache_submitted"]["json"])
        path = f"/cache/prefetches/{submitted['request_id']}"

        async def completed():
            return (result := await new.get(path))["status"] != "pending" and result

        result = await until(completed)
        assert shape(result) == shape(RECORDED["lmcache_completed"]["json"])
        assert shape(await new.get(path)) == shape(RECORDED["lmcache_read_twice"]["json"])
        return result["found_keys"], result["total_keys"]

    assert await found_keys() == (0, 1)
    assert await found_keys(cache_salt="t1") == (1, 1)
    assert await new.cached(ids, cache_salt="t1") == 256
    assert new.engine.ranks[0].model.counters.local_tokens == 256
    short = await new.post("/cache/prefetches", **body | {"token_ids": ids[:255]})
    assert short == RECORDED["lmcache_noop"]["json"]
    refused = RECORDED["lmcache_served_name"]
    assert json.loads(await replay(new, refused)) == refused["json"]


async def test_openai_sdk_sees_cached_tokens_and_continues_a_stored_response(start):
    url = (await start(api_key="k")).engine.url
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k") as sdk:
        cold = await sdk.chat.completions.create(model="sim", messages=QUESTION)
        async with sdk.chat.completions.stream(
            model="sim", messages=QUESTION, stream_options={"include_usage": True}
        ) as stream:
            warm = await stream.get_final_completion()
        assert warm.choices[0].message.content == cold.choices[0].message.content
        assert [r.usage.prompt_tokens_details.cached_tokens for r in (cold, warm)] == [0, 256]

        async with sdk.responses.stream(model="sim", input="Hello there. " * 200) as stream:
            first = await stream.get_final_response()
        second = await sdk.responses.create(model="sim", input="On.", previous_response_id=first.id)
        assert second.usage.input_tokens_details.cached_tokens == 640
        assert second.usage.input_tokens > first.usage.total_tokens
        assert (await sdk.responses.retrieve(first.id)).output_text == first.output_text

        vectors = await sdk.embeddings.create(model="sim", input=["a", "b", "a"])
        assert vectors.data[0].embedding == vectors.data[2].embedding != vectors.data[1].embedding
        with pytest.raises(openai.AuthenticationError):
            await sdk.with_options(api_key="wrong").models.list()


async def test_anthropic_sdk_sees_input_split_by_what_was_cached(start):
    async with anthropic.AsyncAnthropic(base_url=(await start()).engine.url, api_key="k") as sdk:
        request = {"model": "sim", "messages": QUESTION}
        count = (await sdk.messages.count_tokens(**request)).input_tokens
        cold = (await sdk.messages.create(**request, max_tokens=5)).usage
        async with sdk.messages.stream(**request, max_tokens=32_000) as stream:
            warm = await stream.get_final_message()
        assert (cold.input_tokens, cold.cache_creation_input_tokens) == (count - 256, 256)
        assert (warm.usage.input_tokens, warm.usage.cache_read_input_tokens) == (count - 256, 256)
        assert (warm.usage.output_tokens, warm.stop_reason) == (1024, "end_turn")
        thinking = {"type": "enabled", "budget_tokens": 1024}
        with pytest.raises(anthropic.BadRequestError, match="budget_tokens"):
            await sdk.messages.create(**request, max_tokens=1024, thinking=thinking)
