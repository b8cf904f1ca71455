"""The hand-offs as real vLLM does them with no router in between, and the simulation's likeness."""

import re

import pytest

from harness.processes import until
from kvhome_workers.simulated.server import SimulatedEngine
from kvhome_workers.simulated.settings import EngineSettings
from tests.real_engines.fleet import BLOCK_TOKENS, CHUNK_TOKENS, MODEL
from tests.real_engines.split.pairs import NAMED, UNSPLIT, on, prompt, sessions
from tests.simulated.legs import APIS, CHAT, COMPLETIONS, MESSAGES, PREFILL_LEG, request, send
from tests.simulated.recordings import shape


async def hand_off(prefill, decode, api, text, stream):
    first = await send(prefill, api, request(api, text, 1) | NAMED | PREFILL_LEG)
    return first, await send(decode, api, request(api, text, 8, stream) | NAMED | first.handoff)


@on("nixl")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_nixl_gives_the_unsplit_output_and_the_prefill_engines_hit(pair, api, stream):
    text = prompt(f"nixl {api} {stream}", 150)
    async with sessions(pair, pair.prefill.key) as (prefill, decode):
        await send(prefill, api, request(api, text[:500], 1) | NAMED)
        before = await pair.decode.counters()
        first, split = await hand_off(prefill, decode, api, text, stream)
        counted = await pair.decode.counters() - before
        unsplit = await send(decode, api, request(api, text, 8) | NAMED | UNSPLIT)
    assert split.text == unsplit.text != ""
    assert counted.computed_tokens == 0 and counted.pool_hit_tokens >= 150
    assert split.cached_tokens == first.cached_tokens >= 2 * BLOCK_TOKENS
    assert not split.values("kv_transfer_params")


@on("nixl")
@pytest.mark.parametrize("api", APIS)
async def test_simulated_legs_have_the_shape_of_the_real_ones(pair, api):
    settings, text = EngineSettings(model=(MODEL,), handoff="nixl"), prompt(f"shape {api}", 20)
    async with SimulatedEngine(settings) as one, SimulatedEngine(settings) as other:
        shapes = []
        for engines in (pair, (one, other)):
            async with sessions(engines, pair.prefill.key) as both:
                legs = await hand_off(*both, api, text, stream=False)
            shapes.append([shape(leg.objects[0]) for leg in legs])
    assert shapes[0] == shapes[1]


@on("nixl")
async def test_request_for_an_unknown_model_frees_the_prefill_engines_blocks(pair):
    engine, expiries = pair.prefill, "nixl_num_kv_expired_reqs_total"

    async def is_free():
        return not await engine.holds_blocks()

    await until(is_free, seconds=60)
    expired = await engine.metric(expiries)
    async with sessions(pair, engine.key) as (prefill, decode):
        body = request(CHAT, prompt("freed", 100), 1) | NAMED | PREFILL_LEG
        first = await send(prefill, CHAT, body)
        await until(engine.holds_blocks)
        refusal = await send(decode, COMPLETIONS, {"model": "none", "prompt": "x"} | first.handoff)
        await until(is_free, seconds=60)
        await send(prefill, CHAT, request(CHAT, "Hi", 1) | NAMED)  # a step updates the metrics
    assert refusal.status == 404 and await engine.metric(expiries) == expired


@on("nixl", "pool")
async def test_one_template_has_a_later_system_message_hoisted_and_both_render_tools(pair):
    turns = [{"role": "user", "content": "EARLY"}, {"role": "system", "content": "LATE"}]
    tools = [{"name": "TOOL", "input_schema": {"type": "object"}}]
    body = NAMED | {"messages": turns, "tools": tools, "max_tokens": 1}
    async with sessions(pair, pair.decode.key) as (_, engine):
        [ids] = (await send(engine, f"{MESSAGES}/render", body)).values("token_ids")
        [text] = (await send(engine, "/detokenize", NAMED | {"tokens": ids})).values("prompt")
    orders = {"nixl": ["LATE", "TOOL", "EARLY"], "pool": ["TOOL", "EARLY", "LATE"]}
    assert re.findall("EARLY|LATE|TOOL", text) == orders[pair.handoff]


@on("pool")
@pytest.mark.parametrize("api", APIS)
async def test_pool_gives_the_unsplit_output_once_its_write_has_ended(pair, api):
    text = prompt(f"pool {api}", CHUNK_TOKENS)
    async with sessions(pair, pair.prefill.key) as (prefill, decode):
        await send(prefill, api, request(api, text, 1) | NAMED)
        await until(pair.prefill.has_shared_its_chunks)
        split = await send(decode, api, request(api, text, 8, stream=True) | NAMED)
        unsplit = await send(decode, api, request(api, text, 8) | NAMED | UNSPLIT)
    assert split.text == unsplit.text != "" and split.cached_tokens == CHUNK_TOKENS
