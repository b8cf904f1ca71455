"""Conversations through a real router, in front of simulated engines."""

import asyncio
import gzip
import json
from collections import Counter
from pathlib import Path

import pytest

from harness.processes import until
from kvhome_workers.simulated.pool import SharedPool
from tests.support.fleet import PATHS, Conversation, idle, state_of, words

LOGS = sorted((Path(__file__).parents[1] / "recorded" / "clients").glob("*.jsonl.gz"))


async def play(fleet, router, conversations, turns, headers=None):
    """Each conversation's replies, with the conversations taking turns."""
    rounds = [
        [await fleet.say(router, each, headers) for each in conversations] for _ in range(turns)
    ]
    return list(zip(*rounds, strict=True))


def assert_home_and_spread(histories, nodes):
    assert all(len({reply.node for reply in history}) == 1 for history in histories)
    assert all(len({reply.session for reply in history}) == 1 for history in histories)
    homes = Counter(history[0].node for history in histories)
    assert max(homes.values()) <= 1.25 * len(histories) / nodes


@pytest.mark.parametrize("pool", ["none", "warmup"])
@pytest.mark.parametrize("api", PATHS)
async def test_conversations_with_one_system_prompt_spread_and_stay_home(fleet, api, pool):
    await fleet.add_engines(4, pool=SharedPool() if pool != "none" else None)
    router = await fleet.router(pool=pool)
    conversations = [Conversation(api, words(8000, "shared")) for _ in range(40)]
    histories = await play(fleet, router, conversations, 10 if api == "chat" else 3)
    assert_home_and_spread(histories, 4)
    assert len({history[0].session for history in histories}) == 40
    assert idle(router)


async def test_conversations_that_differ_only_after_140k_tokens_each_return_home(fleet):
    await fleet.add_engines(4, speed=2000)
    router = await fleet.router()
    conversations = [Conversation(system=words(560_000, "long")) for _ in range(8)]
    histories = await play(fleet, router, conversations, 3)
    assert_home_and_spread(histories, 4)
    assert all(history[2].cached > history[1].tokens - 100 for history in histories)


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", PATHS)
async def test_a_shared_prompt_makes_no_hot_spot(fleet, api, stream, at_once):
    await fleet.add_engines(4)
    router = await fleet.router()
    system = words(40_000, "shared")
    turns = (fleet.say(router, Conversation(api, system, 40, stream=stream)) for _ in range(200))
    replies = await asyncio.gather(*turns) if at_once else [await turn for turn in turns]
    assert max(Counter(reply.node for reply in replies).values()) <= 1.25 * 50


async def test_a_billing_block_that_changes_every_turn_moves_nothing(fleet):
    await fleet.add_engines(4)
    router = await fleet.router()
    conversation, replies = Conversation("messages"), []
    for turn in range(8):
        texts = [f"x-anthropic-billing-header: cch={turn}", words(4000, "system")]
        conversation.system = [{"type": "text", "text": text} for text in texts]
        replies.append(await fleet.say(router, conversation))
    assert len({(reply.node, reply.session) for reply in replies}) == 1
    assert {reply.reason for reply in replies[1:]} == {"home"}


async def test_users_who_share_a_prompt_cache_key_spread_and_each_stay_home(fleet):
    await fleet.add_engines(4)
    router = await fleet.router()
    conversations = [Conversation(prompt_cache_key="app") for _ in range(200)]
    histories = await play(fleet, router, conversations, 3)
    assert_home_and_spread(histories, 4)
    assert len({history[0].session for history in histories}) == 200


async def test_users_who_share_a_session_header_spread_and_each_stay_home(fleet):
    await fleet.add_engines(4)
    router = await fleet.router()
    conversations = [Conversation() for _ in range(100)]
    histories = await play(fleet, router, conversations, 3, {"x-session-id": "app"})
    assert_home_and_spread(histories, 4)


async def test_applications_that_open_with_the_same_question_are_separate_sessions(fleet):
    await fleet.add_engines(4)
    router = await fleet.router()
    conversations = [Conversation(system=words(2000, f"app{n}")) for n in range(8)]
    for conversation in conversations:
        conversation.number = 0  # the same questions, and even the same answers
    histories = await play(fleet, router, conversations, 3)
    assert_home_and_spread(histories, 4)
    assert len({history[0].session for history in histories}) == 8


async def test_the_same_request_again_and_again_stays_warm(fleet):
    await fleet.add_engines(4)
    router = await fleet.router()
    conversation = Conversation(turn_bytes=4000)
    body = conversation.next_body()
    replies = [await fleet.post(router, conversation.path, body) for _ in range(6)]
    assert all(reply.cached > 900 for reply in replies[1:])


async def test_a_session_whose_engine_dies_goes_on_elsewhere_and_does_not_bounce_back(fleet):
    await fleet.add_engines(3)
    router = await fleet.router()
    conversation = Conversation(system=words(20_000, "system"))
    first = await fleet.say(router, conversation)
    await fleet.engines[first.node].stop()

    moved = await fleet.say(router, conversation)
    assert moved.node != first.node
    assert (moved.reason, moved.session) == ("moved-down", first.session)

    await fleet.engine(port=fleet.engines[first.node].port)
    node = state_of(router).nodes[first.node]
    await until(lambda: node.health.usable)
    assert [(await fleet.say(router, conversation)).node for _ in range(3)] == [moved.node] * 3


def without_ids(request):
    headers = {k: v for k, v in request["headers"].items() if k in ("user-agent", "content-type")}
    body = {k: v for k, v in request["body"].items() if k not in ("prompt_cache_key", "metadata")}
    return request | {"headers": headers, "body": body}


def history_of(request):
    """A plain JSON reading, to check the router's against."""

    def plain(value):
        if isinstance(value, dict):
            return {k: plain(v) for k, v in value.items() if k != "cache_control"}
        return [plain(each) for each in value] if isinstance(value, list) else value

    body = plain(request["body"])
    return [body.get("system"), *(body.get("messages") or body["input"])]


@pytest.mark.parametrize("ids", [True, False], ids=["with ids", "without ids"])
@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.name.split(".")[0])
async def test_in_a_recorded_log_every_turn_goes_to_the_node_of_the_one_it_extends(fleet, log, ids):
    with gzip.open(log) as lines:
        requests = [json.loads(line) for line in lines]
    models = tuple({request["body"]["model"] for request in requests})
    await fleet.add_engines(4, model=models, speed=5000, max_model_len=1_000_000)
    router = await fleet.router()

    earlier, checked = [], 0
    for request in requests if ids else map(without_ids, requests):
        reply = await fleet.post(router, request["path"], request["body"], request["headers"])
        assert reply.status == 200, reply.body
        history = history_of(request)
        extended = [(len(h), node) for h, node in earlier if history[: len(h)] == h]
        if extended:
            assert reply.node in {node for size, node in extended if size == max(extended)[0]}
            checked += 1
        earlier.append((history, reply.node))
    assert checked >= 3
