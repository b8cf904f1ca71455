"""Engines that send what they should not, and set-ups whose ways differ from the usual."""

import json

import pytest
from aiohttp import web

from harness.processes import until
from kvhome.engines import reading
from tests.support.edges import EDGES
from tests.support.fleet import PATHS, Conversation, idle, state_of
from tests.support.meddling import ANSWER, DONE, TOKENS, begin_stream, edits, on_posts

pytestmark = pytest.mark.usefixtures("quick_checks")
NESTED = b"[" * 5000 + b"]" * 5000


def sends(*chunks):
    async def handle(request):
        response = await begin_stream(request, 1)
        for chunk in chunks:
            await response.write(chunk)
        return response

    return on_posts(handle)


@pytest.mark.parametrize(
    "listing",
    [
        NESTED,
        b'{"data": [{"id": "sim", "extra": %b}]}' % NESTED,
        b'{"data": [{"id": "sim", "max_model_len": "long", "parent": {}}, {"id": [1]}, {}]}',
        b'{"data": [{"id": "sim", "deep": %b}]}' % (b"[" * 500 + b"]" * 500),
        b'{"data": [{"id": "\xff"}]}',
    ],
    ids=range(5),
)
async def test_no_list_of_models_harms_the_other_nodes(fleet, listing):
    odd, _ = await fleet.add_engines(2)
    odd.meddle = edits("/v1/models", lambda _: listing)
    router = await fleet.router()
    await router.loops.beside(fleet.say(router, Conversation()))
    listed = await fleet.request("GET", router.http, "/v1/models")
    assert "sim" in [model["id"] for model in listed.json["data"]]
    assert len((await fleet.admin(router, "nodes"))["nodes"]) == 2


@pytest.mark.parametrize(
    "count",
    ["-5", str(2**32), str(2**70), "1.5", '"9"', "NaN", "1000000", NESTED.decode()],
    ids=range(8),
)
@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_an_impossible_count_cuts_no_reply_and_teaches_nothing(fleet, api, count):
    usage = f'"usage": {{"prompt_tokens": {count}, "input_tokens": {count}}}'.encode()
    end = {
        "chat": b'data: {"choices": [], %b}\n\n' % usage + DONE,
        "responses": b'data: {"type": "response.completed", "response": {%b}}\n\n' % usage,
    }[api]
    (await fleet.engine()).meddle = sends(end)
    router = await fleet.router()
    asking = Conversation(api, stream=True, stream_options={"include_usage": True})
    assert (await fleet.say(router, asking)).body == TOKENS[PATHS[api]] + end
    await until(lambda: idle(router))
    assert (await fleet.admin(router, "report"))["figures"]["failed"] == 0
    assert state_of(router).rates.of("sim").tokens_per_byte.value == 0.25
    assert [branch.prompt_tokens for branch in state_of(router).prefixes.branches.values()] == [0]


async def test_a_last_event_too_long_to_keep_still_ends_its_answer(fleet, monkeypatch):
    monkeypatch.setattr(reading, "MAX_KEPT_BYTES", 2**16)
    monkeypatch.setattr(reading, "TRIM_EVERY_CHUNKS", 2)
    end = [b'data: {"type": "response.completed", "text": "', *[b"a" * 2**16] * 99, b'"}\n\n']
    (await fleet.engine()).meddle = sends(*end)
    reply = await fleet.say(await fleet.router(), Conversation("responses"), stream=True)
    assert reply.body == TOKENS[PATHS["responses"]] + b"".join(end)


async def test_an_honest_batch_leaves_the_estimates_alone(fleet):
    async def batch(request):
        return web.json_response(ANSWER | {"usage": {"prompt_tokens": 10_000}})

    (await fleet.engine()).meddle = on_posts(batch)
    router = await fleet.router()
    await fleet.say(router, Conversation("completions"), prompt=["word " * 200] * 40)
    assert state_of(router).rates.of("sim").tokens_per_byte.value == 0.25


@pytest.mark.parametrize("takes", [("0", "1"), ("2", "3")], ids=["Python", "Rust"])
async def test_ranks_that_metrics_number_from_two_are_named_as_the_server_wants(fleet, takes):
    engine, ranks = await fleet.engine(ranks=2), []
    renumber = edits(
        "/metrics", lambda text: text.replace(b'e="0"', b'e="2"').replace(b'e="1"', b'e="3"')
    )

    async def meddle(request, handler):
        if request.method != "POST":
            return await renumber(request, handler)
        if request.headers["x-data-parallel-rank"] not in takes:
            return web.json_response({"error": {"message": "out of range"}}, status=400)
        ranks.append(request.headers["x-data-parallel-rank"])
        return web.json_response(ANSWER)

    engine.meddle = meddle
    router = await fleet.router()
    nodes = {(await fleet.say(router, Conversation(turn_bytes=9000))).node for _ in range(10)}
    assert nodes == {f"{engine.name}@2", f"{engine.name}@3"} and set(ranks) == set(takes)


@pytest.mark.parametrize("sizes", [{"dp_size": 4}, {"dp_size": 1, "attn_dp_size": 4}])
async def test_sglangs_ranks_on_other_hosts_get_traffic(fleet, sizes):
    engine = await fleet.engine(ranks=4)
    shown = b"".join(b'sglang:num_running_reqs{dp_rank="%d"} 0.0\n' % rank for rank in (0, 1))

    async def meddle(request, handler):
        if request.path == "/server_info":
            return web.json_response(sizes)
        return await edits("/metrics", lambda _: shown)(request, handler)

    engine.meddle = meddle
    router = await fleet.router()
    nodes = {(await fleet.say(router, Conversation(turn_bytes=9000))).node for _ in range(24)}
    assert nodes == {f"{engine.name}@{rank}" for rank in range(4)}


@pytest.mark.parametrize("edge", ["http", "generate", "picker"])
@pytest.mark.parametrize(("owner", "wanted"), [("sglang", "base:sql"), ("vllm", "sql")])
async def test_an_adapter_is_asked_for_by_the_name_that_applies_it(fleet, edge, owner, wanted):
    cards = [{"id": "base", "owned_by": owner}, {"id": "sql", "parent": "base", "owned_by": owner}]

    async def meddle(request, handler):
        if request.method == "POST" or request.path == "/v1/models":
            return web.json_response({"data": cards, "status": "completed"} | ANSWER)
        return await handler(request)

    (engine := await fleet.engine()).meddle = meddle
    edge = EDGES[edge](fleet, await fleet.router(picker_listen="127.0.0.1:0"))
    for model in ("sql", wanted, "base"):
        assert (await edge.say(Conversation(model=model))).status == 200
    assert [json.loads(seen.body)["model"] for seen in engine.seen] == [wanted, wanted, "base"]
    for model in ("sql", wanted):
        status = (await edge.say(Conversation("responses", model=model))).status
        assert status == (400 if owner == "sglang" else 200)


async def test_a_websocket_is_refused_in_the_way_that_makes_codex_fall_back(fleet):
    await fleet.engine()
    upgrade = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    reply = await fleet.request("GET", (await fleet.router()).http, "/v1/responses", None, upgrade)
    assert reply.status == 426
