"""vLLM's hand-offs between two simulated engines: NIXL, and a shared pool."""

import asyncio

import pytest

from harness.processes import until
from kvhome_workers.simulated.handoff.base import HandoffCounters
from kvhome_workers.simulated.pool import SharedPool
from tests.simulated.legs import APIS, CHAT, MESSAGES, PREFILL_LEG, RESPONSES, request, send

TEXT = "a long prompt " * 200
NEVER = {"load_tokens_per_second": 1e-3}  # a transfer that outlasts the test


async def prefilled(prefill, api=CHAT, text=TEXT):
    return await send(prefill.http, api, request(api, text, 1) | PREFILL_LEG)


def model(client):
    return client.engine.ranks[0].model


async def settles(client, **counts):
    await until(lambda: client.engine.handoff.counters == HandoffCounters(**counts))
    assert bool(model(client).storage.cache.pinned_blocks) == bool(counts.get("held"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_decode_engine_pulls_the_prompt_and_reports_the_prefill_engines_hit(
    start, api, stream
):
    prefill, decode = await start(handoff="nixl"), await start(handoff="nixl")
    await send(prefill.http, api, request(api, TEXT[:1000], 1))
    first = await prefilled(prefill, api)
    await settles(prefill, held=1)
    split = await send(decode.http, api, request(api, TEXT, 8, stream) | first.handoff)
    await settles(prefill, pulled=1)
    assert model(decode).counters.computed_tokens == 0
    assert split.cached_tokens == first.cached_tokens == 192
    assert not split.values("kv_transfer_params")
    unsplit = await send(decode.http, api, request(api, TEXT, 8))
    assert split.text == unsplit.text != "" and unsplit.cached_tokens >= 640


@pytest.mark.parametrize("api", APIS)
async def test_pool_passes_a_prompt_on_with_no_protocol(start, api):
    pool = SharedPool()
    prefill, decode = await start(pool), await start(pool)
    assert not (await prefilled(prefill, api)).values("kv_transfer_params")
    assert (await send(decode.http, api, request(api, TEXT, 8))).cached_tokens >= 640
    assert model(decode).counters.computed_tokens <= 64


@pytest.mark.parametrize("misuse", ["expired", "reused", "another prompt"])
async def test_misused_handoff_answers_200_with_the_wrong_words(start, misuse):
    prefill = await start(handoff="nixl", handoff_seconds=0.01 if misuse == "expired" else None)
    decode, body = await start(handoff="nixl"), request(CHAT, TEXT, 8)
    first = await prefilled(prefill, text="other" if misuse == "another prompt" else TEXT)
    counts = {"mismatched": 1, "pulled": 1}
    if misuse == "expired":
        await settles(prefill, expired=1)
        counts = {"stale": 1, "expired": 1}
    elif misuse == "reused":
        await send(decode.http, CHAT, body | first.handoff)
        counts = {"stale": 1, "pulled": 1}
    wrong = await send(decode.http, CHAT, body | first.handoff)
    assert wrong.status == 200 and wrong.text != (await send(prefill.http, CHAT, body)).text
    await settles(prefill, **counts)
    assert (await prefill.get("/handoffs")).items() >= counts.items()


@pytest.mark.parametrize(
    ("fault", "counts"),
    [
        ({"model": "other"}, {"released": 1}),
        ({"max_tokens": 10**9}, {"released": 1}),
        ({"messages": 7}, {"held": 1}),
    ],
)
async def test_refusal_frees_the_blocks_unless_the_body_is_malformed(start, fault, counts):
    prefill, decode = await start(handoff="nixl"), await start(handoff="nixl")
    body = request(CHAT, TEXT, 8) | (await prefilled(prefill)).handoff | fault
    assert (await send(decode.http, CHAT, body)).status in (400, 404)
    await settles(prefill, **counts)


async def test_prefill_engine_cannot_be_made_to_free_its_own_blocks(start):
    prefill, decode = await start(handoff="nixl"), await start(handoff="nixl")
    for engine in (prefill, decode):
        handoff = (await prefilled(prefill)).handoff
        refusal = await send(engine.http, CHAT, request(CHAT, "x", 1) | handoff | {"model": "no"})
        assert refusal.status == 404
    await settles(prefill, held=1, released=1)


async def test_hanging_up_on_the_decode_engine_frees_the_blocks(start):
    prefill, decode = await start(handoff="nixl"), await start(handoff="nixl", **NEVER)
    body = request(CHAT, TEXT, 8) | (await prefilled(prefill)).handoff
    leg = asyncio.create_task(send(decode.http, CHAT, body))
    await until(lambda: model(decode).waiting_requests)
    leg.cancel()
    await settles(prefill, released=1)


async def test_hanging_up_on_the_prefill_engine_holds_nothing(start):
    prefill = await start(handoff="nixl", speed=1e-6)
    leg = asyncio.create_task(prefilled(prefill))
    await until(lambda: model(prefill).running_requests)
    leg.cancel()
    await until(lambda: model(prefill).counters.aborted_requests)
    await settles(prefill)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("midway", [False, True])
async def test_losing_the_prefill_engine_fails_the_request(start, midway, stream):
    prefill, decode = await start(handoff="nixl"), await start(handoff="nixl", **NEVER)
    body = request(CHAT, TEXT, 8, stream) | (await prefilled(prefill)).handoff
    if not midway:
        await prefill.engine.stop()
    leg = asyncio.create_task(send(decode.http, CHAT, body))
    if midway:
        await until(lambda: model(decode).waiting_requests)
        await prefill.engine.stop()
    answer = await leg
    assert answer.status == (200 if stream else 500) and answer.values("code") == [500]
    await settles(decode, failed=1)


@pytest.mark.parametrize("api", APIS)
async def test_failed_transfer_ends_a_stream_with_an_error_but_cuts_one_of_responses(start, api):
    prefill, decode = await start(handoff="nixl"), await start(handoff="nixl")
    body = request(api, TEXT, 8, stream=True) | (await prefilled(prefill, api)).handoff
    await prefill.engine.stop()
    answer = await send(decode.http, api, body)
    assert answer.status == 200 and not answer.text
    assert answer.cut == (api == RESPONSES) != bool(answer.values("error"))


async def test_host_that_is_not_a_loopback_address_is_never_dialled(start, monkeypatch):
    prefill, decode = await start(handoff="nixl"), await start(handoff="nixl")
    handoff, dialled = (await prefilled(prefill)).handoff, []

    async def refuse(host, _):
        dialled.append(host)
        raise ConnectionError

    monkeypatch.setattr(asyncio, "open_connection", refuse)
    handoff["kv_transfer_params"]["remote_host"] = "prefill.invalid"
    assert (await send(decode.http, CHAT, request(CHAT, TEXT, 8) | handoff)).status == 500
    assert not dialled


async def test_only_a_prefill_leg_may_have_a_limit_below_its_thinking_budget(start):
    prefill = await start(handoff="nixl")
    body = request(MESSAGES, TEXT, 1) | {"thinking": {"type": "enabled", "budget_tokens": 2000}}
    assert (await send(prefill.http, MESSAGES, body)).status == 400
    assert (await send(prefill.http, MESSAGES, body | PREFILL_LEG)).status == 200
