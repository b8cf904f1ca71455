"""What goes in and out of the traffic port."""

import asyncio
import gzip
import json

import anthropic
import openai
import pytest

from harness.processes import until
from tests.support.fleet import PATHS, Conversation, idle, state_of, words
from tests.support.meddling import begin_stream, on_posts

HELLO = [{"role": "user", "content": words(2000, "hello")}]


@pytest.fixture
async def router(fleet):
    await fleet.add_engines(2)
    return await fleet.router()


def seen(fleet):
    return [request for engine in fleet.engines.values() for request in engine.seen]


@pytest.mark.parametrize("api", PATHS)
async def test_the_engine_gets_the_clients_very_bytes(fleet, router, api):
    conversation = Conversation(api, z_unknown={"b": [1.10, {"y": None}], "a": "é"})
    body = json.dumps(conversation.next_body(), indent=3).encode() + b"\r\n"
    headers = {"x-custom": "kept", "traceparent": "00-ab-cd-01", "x-request-id": "mine"}
    reply = await fleet.post(router, conversation.path + "?beta=a%20b", body, headers)
    [request] = seen(fleet)
    assert (reply.status, request.body) == (200, body)
    assert request.target == conversation.path + "?beta=a%20b"
    assert request.headers.items() >= headers.items()
    assert reply.headers["x-request-id"] == "mine"


async def test_a_stream_split_at_every_byte_arrives_unchanged_and_is_still_read(fleet):
    stream = (
        'data: {"choices":[{"delta":{"content":"né 🙂"}}]}\r\n\r\n'
        'data: {"choices":[],"usage":{"prompt_tokens":77,"completion_tokens":2}}\n\n'
        "data: [DONE]\n\n"
    ).encode()

    async def trickle(request):
        response = await begin_stream(request)
        for byte in stream:
            await response.write(bytes([byte]))
            await asyncio.sleep(0.001)
        return response

    (await fleet.engine()).meddle = on_posts(trickle)
    router = await fleet.router()
    asking = Conversation(stream=True, stream_options={"include_usage": True})
    assert (await fleet.say(router, asking)).body == stream
    [branch] = state_of(router).prefixes.branches.values()
    assert branch.prompt_tokens == 77


async def test_the_official_sdks_need_only_the_base_url(fleet):
    await fleet.add_engines(2, api_key="key")
    url = f"http://{(await fleet.router(engine_key='key')).http}"
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key") as client:
        assert [model.id async for model in client.models.list()] == ["sim"]
        await client.chat.completions.create(model="sim", messages=HELLO)
        chunks = await client.chat.completions.create(
            model="sim", messages=HELLO, stream=True, stream_options={"include_usage": True}
        )
        assert [each async for each in chunks][-1].usage.prompt_tokens_details.cached_tokens > 400
        assert (await client.embeddings.create(model="sim", input="a")).data
    async with anthropic.AsyncAnthropic(base_url=url, api_key="key") as client:
        request = {"model": "sim", "messages": HELLO, "system": "Another."}
        await client.messages.create(**request, max_tokens=2)
        async with client.messages.stream(**request, max_tokens=2) as events:
            assert (await events.get_final_message()).usage.cache_read_input_tokens > 400
        assert (await client.messages.count_tokens(**request)).input_tokens > 400


async def test_the_routers_key_is_never_lent(fleet):
    engine = await fleet.engine(api_key="key")
    router = await fleet.router(engine_key="key")
    reply = await fleet.post(router, PATHS["chat"], Conversation().next_body())
    assert reply.status == 401
    assert "authorization" not in engine.seen[0].headers


async def test_each_model_and_adapter_goes_to_a_node_that_lists_it(fleet):
    small, large = (
        await fleet.engine(model=("s",), lora=("s-law",)),
        await fleet.engine(model=("l",)),
    )
    router = await fleet.router()
    for model, engine in (("s", small), ("s-law", small), ("l", large)) * 3:
        assert (await fleet.say(router, Conversation(model=model))).node == engine.name
    reply = await fleet.post(router, PATHS["chat"], Conversation(model="x").next_body())
    assert reply.status == 404
    assert "l, s, s-law" in reply.json["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_is_continued_and_fetched_where_it_is_kept(fleet, router, stream):
    async with openai.AsyncOpenAI(base_url=f"http://{router.http}/v1", api_key="k") as client:
        for number in range(4):
            first = await client.responses.create(model="sim", input=f"q{number}", stream=stream)
            if stream:
                first = [event async for event in first][-1].response
            await client.responses.create(model="sim", input="on", previous_response_id=first.id)
            assert (await client.responses.retrieve(first.id)).id == first.id
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve("resp_unknown")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"model": "sim", "messages": [', "truncated"),
        (b"", "truncated"),
        (b"[]", "Expected `object`"),
        (b'{"model": "sim"}', "missing required field `messages`"),
        (b'{"model": "sim", "messages": "hi"}', "$.messages"),
        (b'{"model": "sim", "messages": [{"content": "\xff"}]}', "UTF-8"),
        (rb'{"model": "sim", "messages": [{"content": "cut \ud83d"}]}', "surrogate"),
    ],
)
@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_bad_body_gets_its_cause_in_the_apis_shape(fleet, router, api, body, cause):
    reply = await fleet.post(router, PATHS[api], body)
    assert reply.status == 400
    assert cause in reply.json["error"]["message"]
    assert reply.json.get("type") == ("error" if api == "messages" else None)
    assert reply.headers["x-request-id"]
    assert not seen(fleet)


@pytest.mark.parametrize(
    "path", ["/reset_prefix_cache", "/v1/load_lora_adapter", "/v1/responses/..%2F..%2Fsleep/cancel"]
)
async def test_an_engines_admin_routes_are_not_passed(fleet, router, path):
    assert (await fleet.post(router, path, {})).status == 404
    assert not seen(fleet)


@pytest.mark.parametrize("path", [*PATHS.values(), "/v1/embeddings"])
@pytest.mark.parametrize("field", ["kv_transfer_params", "bootstrap_host", r"vllm\u005fxargs"])
async def test_fields_that_control_the_engine_are_refused(fleet, router, path, field):
    body = '{"model":"sim","messages":[],"prompt":"a","input":"a","%s":{"a":1}}' % field  # noqa: UP031
    reply = await fleet.post(router, path, body.encode())
    assert (reply.status, seen(fleet)) == (400, [])
    assert "controls the engine" in reply.json["error"]["message"]


async def test_headers_that_control_the_engine_are_dropped(fleet, router):
    names = ["X-Data-Parallel-Rank", "X-Override-Priority", "X-Vllm-Priority", "X-Session-ID"]
    await fleet.say(router, Conversation(), dict.fromkeys(names, "31337"))
    assert "31337" not in seen(fleet)[0].headers.values()


async def test_a_compressed_body_is_passed_on_plain(fleet, router):
    body = json.dumps(Conversation().next_body()).encode()
    reply = await fleet.post(
        router, PATHS["chat"], gzip.compress(body), {"content-encoding": "gzip"}
    )
    assert (reply.status, seen(fleet)[0].body) == (200, body)
    broken = await fleet.post(router, PATHS["chat"], body, {"content-encoding": "gzip"})
    assert broken.status == 400
    unknown = await fleet.post(router, PATHS["chat"], body, {"content-encoding": "br"})
    assert unknown.status == 415
    assert b"HTTP" not in unknown.body


async def test_an_http_1_0_client_gets_its_stream_without_chunk_marks(fleet, router):
    body = json.dumps(Conversation(stream=True, max_tokens=30).next_body()).encode()
    reader, writer = await asyncio.open_connection(*router.http)
    writer.write(b"POST /v1/chat/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n" % len(body))
    writer.write(body)
    events = (await reader.read()).partition(b"\r\n\r\n")[2].split(b"\n\n")
    writer.close()
    assert len(events) > 5
    assert all(event.startswith(b"data: ") for event in events[:-1])
    await until(lambda: idle(router))
