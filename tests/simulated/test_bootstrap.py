"""SGLang's hand-off between two simulated engines."""

import asyncio

import pytest

from harness.processes import until
from kvhome.errors import UserError
from kvhome_workers.simulated.handoff.base import HandoffCounters
from kvhome_workers.simulated.settings import EngineSettings
from tests.simulated.legs import APIS, CHAT, MESSAGES, RESPONSES, request, send

TEXT = "a long prompt " * 200


@pytest.fixture
def pair(start):
    """Starts the two engines, and gives the fields that join them in room 7."""

    async def pair(**settings):
        prefill = await start(dialect="sglang", handoff="prefill", **settings)
        decode = await start(dialect="sglang", handoff="decode", **settings)
        port = (await prefill.get("/server_info"))["disaggregation_bootstrap_port"]
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 7}
        return prefill, decode, room

    return pair


def counters(client):
    return client.engine.handoff.counters


def computed(client):
    return [rank.model.counters.computed_tokens for rank in client.engine.ranks]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_either_leg_waits_for_the_other_and_only_the_prefill_engine_computes(
    start, pair, api, stream
):
    prefill, decode, room = await pair()
    await send(prefill.http, api, request(api, TEXT[:1000], 1))
    before, body = computed(prefill), request(api, TEXT, 8, stream) | room
    early, late = (prefill, decode) if stream else (decode, prefill)
    waiting = asyncio.create_task(send(early.http, api, body))
    await until(lambda: counters(early).waiting)
    assert computed(prefill) == before
    answers = {late: await send(late.http, api, body), early: await waiting}
    unsplit = await send((await start(dialect="sglang")).http, api, request(api, TEXT, 8))
    assert answers[decode].text == unsplit.text and answers[prefill].text == unsplit.text[:4]
    assert answers[decode].cached_tokens == answers[prefill].cached_tokens == 192
    assert computed(decode) == [0] and counters(prefill) == HandoffCounters(pulled=1)
    await until(lambda: not prefill.engine.ranks[0].model.storage.cache.pinned_blocks)


async def test_decode_engine_reports_its_own_hit_when_that_is_longer(pair):
    prefill, decode, room = await pair()
    body = request(CHAT, TEXT, 8) | room
    for expected in (0, 704):
        prefill.engine.ranks[0].model.storage.cache.clear()
        first, second = await asyncio.gather(*(send(e.http, CHAT, body) for e in (prefill, decode)))
        assert (first.cached_tokens, second.cached_tokens) == (0, expected)


async def test_request_without_a_room_is_refused(pair):
    for engine in (await pair())[:2]:
        assert (await send(engine.http, CHAT, request(CHAT, TEXT, 8))).status == 400


async def test_lone_leg_fails_when_its_time_is_up(pair):
    *engines, room = await pair(handoff_seconds=0.01)
    for engine in engines:
        assert (await send(engine.http, CHAT, request(CHAT, TEXT, 8) | room)).status == 500
        assert counters(engine).failed == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_failed_handshake_names_the_room_and_has_the_status_of_its_api(pair, api, stream):
    prefill, decode, room = await pair()
    await prefill.engine.stop()
    answer = await send(decode.http, api, request(api, TEXT, 8, stream) | room)
    assert answer.status == (200 if stream else 400 if api == RESPONSES else 500)
    assert ("bootstrap_room=7" in answer.raw) == (stream or api != MESSAGES)


@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize("slow", [{"speed": 1e-6}, {"load_tokens_per_second": 1e-3}])
async def test_hanging_up_on_one_leg_fails_the_other(pair, leaver, slow):
    *engines, room = await pair(**slow)
    body = request(CHAT, TEXT, 8) | room
    legs = [asyncio.create_task(send(engine.http, CHAT, body)) for engine in engines]
    await until(lambda: engines["speed" not in slow].engine.ranks[0].requests)
    legs[leaver].cancel()
    assert (await legs[1 - leaver]).status == 500
    caches = [engine.engine.ranks[0].model.storage.cache for engine in engines]
    await until(lambda: not any(cache.pinned_blocks for cache in caches))


async def test_room_picks_the_prefill_rank_and_another_rank_fails(pair):
    prefill, decode, room = await pair(ranks=4)
    body = request(CHAT, TEXT, 8) | room
    await asyncio.gather(*(send(engine.http, CHAT, body) for engine in (prefill, decode)))
    assert [bool(tokens) for tokens in computed(prefill)] == [False, False, False, True]
    assert (await send(prefill.http, CHAT, body, {"X-data-parallel-rank": "0"})).status == 500


@pytest.mark.parametrize(
    ("handoff", "label", "mode"),
    [("none", "unified", "null"), ("prefill",) * 3, ("decode",) * 3],
)
async def test_engine_says_which_side_it_is(start, handoff, label, mode):
    client = await start(dialect="sglang", handoff=handoff)
    info = await client.get("/server_info")
    assert (info["disaggregation_mode"], info["version"]) == (mode, "1.0.1")
    assert f'engine_type="{label}"' in await (await client.http.get("/metrics")).text()


@pytest.mark.parametrize(("dialect", "handoff"), [("vllm", "prefill"), ("sglang", "nixl")])
def test_handoff_of_the_other_engine_is_refused(dialect, handoff):
    with pytest.raises(UserError, match="--handoff"):
        EngineSettings(dialect=dialect, handoff=handoff)
