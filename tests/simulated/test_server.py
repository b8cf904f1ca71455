import asyncio
import gc
import io
import json
import socket
from contextlib import suppress

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.processes import until
from tests.simulated.prompts import full

TEXT = "four" * 130
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 2}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/completions": {"prompt": TEXT},
    "/v1/responses": {"input": TEXT},
}
NEVER = 1e-6  # a speed at which no prefill ends


@pytest.mark.parametrize("path", BODIES)
async def test_rendered_ids_hit_the_blocks_of_their_request(start, path):
    client = await start()
    await client.post(path, **BODIES[path])
    rendered = await client.post(f"{path}/render", **BODIES[path])
    ids = (rendered[0] if path == "/v1/completions" else rendered)["token_ids"]
    assert await client.cached(ids) == 128


async def test_salts_adapters_and_ranks_have_their_own_blocks_but_aliases_share(start):
    client = await start(model=("sim", "alias"), lora=("sql",), ranks=2)
    zero, one = ({"X-data-parallel-rank": rank} for rank in "01")
    assert await client.cached(TEXT, zero) == 0
    assert await client.cached(TEXT, zero, model="alias") == 128
    assert await client.cached(TEXT, zero, model="sql") == 0
    assert await client.cached(TEXT, zero, cache_salt="s") == 0
    assert await client.cached(TEXT, one) == 0
    cards = (await client.get("/v1/models"))["data"]
    assert {card["id"]: card["parent"] for card in cards} == {
        "sim": None,
        "alias": None,
        "sql": "sim",
    }

    families = text_string_to_metric_families(await (await client.http.get("/metrics")).text())
    by_source = {
        (sample.labels["engine"], sample.labels["source"]): sample.value
        for family in families
        for sample in family.samples
        if sample.name == "vllm:prompt_tokens_by_source_total" and sample.value
    }
    assert by_source == {
        ("0", "local_compute"): 4 * 130 - 128,
        ("0", "local_cache_hit"): 128,
        ("1", "local_compute"): 130,
    }


async def test_reset_empties_the_cache(start):
    client = await start()
    await client.cached(TEXT)
    assert await client.post("/reset_prefix_cache") == {"success": True}
    assert await client.cached(TEXT) == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_engine_that_reports_no_cached_tokens_never_names_them(start, path, stream):
    client = await start(report_cached=False)
    body = BODIES[path] | {"stream": stream, "stream_options": {"include_usage": True}}
    text = await (await client.http.post(path, json=body)).text()
    assert '"usage":{' in text and "cache" not in text


@pytest.mark.parametrize("path", BODIES)
async def test_headers_come_before_prefill_ends_and_hanging_up_aborts(start, path):
    client = await start(speed=NEVER)
    model = client.engine.ranks[0].model
    response = await client.http.post(path, json=BODIES[path] | {"stream": True})
    if path == "/v1/responses":
        assert b"response.created" in await response.content.readuntil(b"\n\n")
        assert b"response.in_progress" in await response.content.readuntil(b"\n\n")
    assert (response.content.read_nowait(), model.running_requests) == (b"", 1)
    assert await client.post("/reset_prefix_cache") == {"success": False}
    response.close()
    await until(lambda: model.counters.aborted_requests == 1)
    assert model.storage.cache.pinned_blocks == 0


async def test_hanging_up_on_a_reply_that_is_not_streamed_aborts_it(start):
    client = await start(speed=NEVER)
    model = client.engine.ranks[0].model
    request = asyncio.create_task(client.cached(TEXT))
    await until(lambda: model.running_requests)
    request.cancel()
    await until(lambda: model.counters.aborted_requests == 1)


async def test_tokens_stream_as_they_are_made_until_stop_cuts_them_off(start):
    client = await start(speed=1)
    body = {"prompt": "hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    response = await client.http.post("/v1/completions", json=body)
    for _ in range(5):
        assert b'"text"' in await response.content.readuntil(b"\n\n")
    await client.engine.stop()
    await client.engine.stop()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()
    with pytest.raises(aiohttp.ClientConnectorError):
        await client.http.get("/health")


@pytest.mark.parametrize("loop_steps", range(6))
async def test_stop_also_cuts_a_connection_that_is_just_being_accepted(start, loop_steps):
    engine = (await start()).engine
    gc.disable()  # or it might close a socket that was left open
    try:
        with socket.create_connection(engine.address, timeout=5) as client:
            for _ in range(loop_steps):
                await asyncio.sleep(0)
            await engine.stop()
            with suppress(ConnectionResetError):
                assert await asyncio.to_thread(client.recv, 1) == b""
    finally:
        gc.enable()


async def test_many_streams_at_once_each_get_all_their_tokens(start):
    client = await start(speed=20)

    async def events(number):
        body = {"prompt": f"{TEXT}{number}", "max_tokens": 1 + number % 30, "stream": True}
        return (await (await client.http.post("/v1/completions", json=body)).read()).count(b'text"')

    assert await asyncio.gather(*map(events, range(300))) == [1 + n % 30 for n in range(300)]


async def test_body_of_64_mib_is_served(start):
    body = json.dumps(CHAT | {"client_log": "x" * 2**26}).encode()
    response = await (await start()).http.post("/v1/chat/completions", data=io.BytesIO(body))
    assert response.status == 200


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/chat/completions", b"{}", "messages"),
        ("/v1/chat/completions", b'{"messages": [3]}', "messages[0]"),
        ("/v1/chat/completions", b'{"messages": [], "tools": [{"a": ' + b"[" * 9999, "recursion"),
        ("/v1/messages", b'{"messages": []}', "max_tokens"),
        ("/v1/completions", b'{"prompt": "\xff"}', "UTF-8"),
        ("/v1/completions", b'{"prompt": ""}', "empty"),
        ("/v1/completions", b'{"prompt": [-1]}', "prompt[0]"),
        ("/v1/completions", b'{"prompt": ["a", "b"]}', "one prompt"),
        ("/v1/completions", b'{"prompt": "a", "cache_salt": "a/b"}', "cache_salt"),
        ("/v1/completions", b'{"prompt": "a", "max_tokens": 262144}', "context length"),
        ("/tokenize", b"{}", "required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_request_is_a_400_that_names_the_cause(start, path, body, cause):
    response = await (await start()).http.post(path, data=body)
    assert response.status == 400
    assert cause in (await response.json())["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_full_queue_is_a_plain_503_until_it_has_room(start, path, stream):
    client, body = await start(max_queued_requests=2, speed=1), BODIES[path] | {"stream": stream}
    with full(client.engine):
        refused = await client.http.post(path, json=body)
        assert refused.status == 503
        assert "try again later" in (await refused.json())["error"]["message"]
    async with client.http.post(path, json=body) as accepted:
        assert accepted.status == 200
