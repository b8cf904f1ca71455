"""Nodes that fail quickly, and so look idle. None may draw the work that it then fails."""

import json

import aiohttp
import pytest
from aiohttp import web

from harness.processes import until
from tests.request.test_split import cold, computed
from tests.support.fleet import PATHS, Conversation, idle
from tests.support.meddling import DONE, TOKENS, answers, begin_stream, dies_after, edits, on_posts
from tests.support.turns import watch_turns

SESSIONS = 30
NO_TOKENS = {"input_tokens": 5, "output_tokens": 0}


def choice(reason):
    ending = {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
    return [ending], ending


def message(reason, output_tokens):
    usage = NO_TOKENS | {"output_tokens": output_tokens}
    delta = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    whole = {"type": "message", "content": [], "stop_reason": reason, "usage": usage}
    return [delta, {"type": "message_stop"}], whole


CANCELLED = {"id": "r", "object": "response", "status": "cancelled", "output": []}
# By name: an API, how a stream of it ends when the engine gives up, and the same not streamed.
GIVING_UP = {
    "abort": ("chat", *choice("abort")),
    "interrupted": ("chat", *choice("server_interrupted")),
    "error": ("completions", *choice("error")),
    "no stop reason": ("messages", *message(None, 1)),
    "no tokens": ("messages", *message("end_turn", 0)),
    "cancelled": ("responses", [{"type": "response.completed", "response": CANCELLED}], CANCELLED),
    "nothing": ("chat", [], None),
    "no choices": ("completions", [], {"choices": []}),
    "bare message": ("messages", [{"type": "message_stop"}], {"type": "message", "content": []}),
}


def gives_up(how, after=None):
    """With `after`, it first sends a token and waits for that."""
    _, events, whole = GIVING_UP[how]

    async def handle(request):
        if not (await request.json()).get("stream"):
            return web.json_response(whole) if whole else web.Response(text="<html></html>")
        response = await begin_stream(request, tokens=1 if after else 0)
        if after:
            await until(after)
        for event in events:
            await response.write(b"data: %b\n\n" % json.dumps(event).encode())
        await response.write(DONE)
        return response

    return on_posts(handle)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("how", GIVING_UP)
async def test_a_200_that_means_failure_is_retried_and_its_node_taken_out(fleet, how, stream):
    bad, *_ = await fleet.add_engines(3)
    turns = watch_turns(router := await fleet.router())
    bad.meddle = gives_up(how)
    for _ in range(SESSIONS):
        reply = await fleet.say(router, Conversation(GIVING_UP[how][0], stream=stream))
        assert reply.node != bad.name
    assert {each.outcome for turn in turns for each in turn.earlier_attempts} == {"failed"}
    assert sum(turn.attempts > 1 for turn in turns) <= SESSIONS / 5


@pytest.mark.parametrize("stream", [False, True])
async def test_with_no_other_node_it_is_an_error_and_is_not_billed(fleet, stream):
    engine = await fleet.engine()
    turns = watch_turns(router := await fleet.router())
    engine.meddle = gives_up("abort")
    reply = await fleet.post(router, PATHS["chat"], Conversation(stream=stream).next_body())
    assert (reply.status, turns[0].outcome, turns[0].prompt_tokens) == (502, "failed", None)


@pytest.mark.parametrize("how", ["abort", "interrupted", "error", "no stop reason", "cancelled"])
async def test_giving_up_after_output_cuts_the_stream(fleet, how):
    engine, conversation, received = await fleet.engine(), Conversation(GIVING_UP[how][0]), []
    turns = watch_turns(router := await fleet.router())
    engine.meddle = gives_up(how, after=lambda: received)
    response = await fleet.stream(router, conversation)
    with pytest.raises(aiohttp.ClientPayloadError):
        async for chunk in response.content.iter_any():
            received.append(chunk)
    sent = b"".join(received)
    assert sent.startswith(TOKENS[conversation.path]) and b'"error"' in sent and DONE not in sent
    assert turns[0].outcome == "cut"


async def test_a_client_that_cancels_its_own_response_blames_no_node(fleet):
    engine = await fleet.engine()
    turns = watch_turns(router := await fleet.router())
    engine.meddle = gives_up("cancelled")
    await fleet.say(router, Conversation("responses", background=True, stream=True))
    assert turns[0].outcome == "completed"


async def is_served(fleet, router, conversation, headers=None):
    try:
        reply = await fleet.post(router, conversation.path, conversation.next_body(), headers)
    except aiohttp.ClientPayloadError:
        return False
    return reply.status == 200


@pytest.mark.parametrize("meddle", [answers(400), answers(422), dies_after(1)])
async def test_failures_that_cannot_be_retried_draw_no_more_sessions(fleet, meddle):
    bad, *_ = await fleet.add_engines(3)
    router, bad.meddle = await fleet.router(), meddle
    served = [await is_served(fleet, router, Conversation(stream=True)) for _ in range(SESSIONS)]
    assert 0 < served.count(False) <= SESSIONS / 5


async def test_a_session_leaves_a_home_that_cuts_each_of_its_turns(fleet):
    await fleet.add_engines(2)
    router, conversation = await fleet.router(), Conversation(stream=True, turn_bytes=20_000)
    fleet.engines[(await fleet.say(router, conversation)).node].meddle = dies_after(1)
    assert [await is_served(fleet, router, conversation) for _ in range(5)][-2:] == [True, True]


async def test_one_tenants_bad_requests_move_no_other_tenant(fleet):
    engine, _ = await fleet.add_engines(2)
    router = await fleet.router(tenant_header="x-tenant")
    engine.meddle = answers(400)
    while len(engine.seen) < 3:
        await is_served(fleet, router, Conversation(), {"x-tenant": "clumsy"})
    engine.meddle = None
    replies = [await fleet.say(router, Conversation(), {"x-tenant": "other"}) for _ in range(8)]
    assert len({reply.node for reply in replies}) == 2


async def split_router(fleet, handoff, prefills, decodes):
    nodes = [f"{each.url},role=prefill" for each in prefills]
    nodes += [f"{each.url},role=decode" for each in decodes]
    return await fleet.router(node=tuple(nodes), handoff=handoff)


@pytest.mark.parametrize("prefills", [1, 2])
async def test_a_decode_node_that_no_transfer_reaches_fails_nobody_and_is_avoided(fleet, prefills):
    sources = await fleet.add_engines(prefills, dialect="sglang", handoff="prefill")
    bad, *_ = decodes = await fleet.add_engines(3, dialect="sglang", handoff="decode")
    router, bad.meddle = await split_router(fleet, "sglang", sources, decodes), answers(500)
    for _ in range(SESSIONS):
        await fleet.say(router, Conversation(stream=True))
    assert 0 < len(bad.seen) <= SESSIONS / 5
    await until(lambda: idle(router))


async def test_both_legs_name_the_prefill_nodes_rank(fleet):
    prefill = await fleet.engine(dialect="sglang", handoff="prefill", ranks=3)
    decode = await fleet.engine(dialect="sglang", handoff="decode")
    router = await split_router(fleet, "sglang", [prefill], [decode])
    for _ in range(10):
        await fleet.say(router, cold())
    ranks = [int(seen.headers["x-data-parallel-rank"]) for seen in prefill.seen]
    for engine in (prefill, decode):
        assert [json.loads(seen.body)["disagg_prefill_dp_rank"] for seen in engine.seen] == ranks


async def test_nixl_pairs_only_engines_of_one_version(fleet):
    *prefills, decode = await fleet.add_engines(3, handoff="nixl", speed=20)
    prefills[0].meddle = edits("/version", lambda _: b'{"version": "9.9.9"}')
    router = await split_router(fleet, "nixl", prefills, [decode])
    for number in range(6):
        await fleet.say(router, Conversation(system=f"{number} " * 20_000))
    assert [len(each.seen) for each in prefills] == [0, 6]


async def test_a_pair_whose_transfers_fail_is_soon_left_alone(fleet):
    prefill, decode = await fleet.add_engines(2, handoff="nixl", speed=20)

    async def refuse_transfers(request, handler):
        is_transfer = b"kv_transfer_params" in await request.read()
        return await (answers(500)(request, handler) if is_transfer else handler(request))

    router, decode.meddle = await split_router(fleet, "nixl", [prefill], [decode]), refuse_transfers
    for number in range(10):
        await fleet.say(router, Conversation(system=f"{number} " * 10_000))
    assert 3 <= len(prefill.seen) <= 6


async def test_a_hybrid_that_keeps_nothing_of_a_transfer_computes_only_one_prompt_again(fleet):
    prefill, decode = await fleet.add_engines(2, handoff="nixl", cache_kind="linear", speed=20)
    router = await split_router(fleet, "nixl", [prefill], [decode])
    for number in range(4):
        conversation = Conversation(system=f"{number} " * 20_000)
        for _ in range(3):
            reply = await fleet.say(router, conversation)
    assert reply.tokens / 2 < computed(decode) < 1.5 * reply.tokens


async def test_invalid_requests_put_no_prefill_node_out_of_use(fleet):
    prefill, decode = await fleet.add_engines(2, handoff="nixl", speed=20)
    turns = watch_turns(router := await split_router(fleet, "nixl", [prefill], [decode]))
    prefill.meddle = decode.meddle = answers(400)
    for _ in range(8):
        assert not await is_served(fleet, router, cold())
    prefill.meddle = decode.meddle = None
    await fleet.say(router, cold())
    assert turns[-1].prefill_node == prefill.name
