"""Clients that leave or ask too much, a queue that is full, and an engine that restarts."""

import asyncio
import itertools

import aiohttp
import pytest

from harness.processes import until
from tests.real_engines.clients import CLIENTS, Conversation
from tests.real_engines.fleet import START_SECONDS
from tests.real_engines.replicas import new_cluster, running_replicas
from tests.real_engines.sglang.admin import node_becomes, nodes_of, records_of
from tests.real_engines.sglang.engine import ENDLESS, TEMPLATE_TOKENS, Engine
from tests.real_engines.sglang.record import request
from tests.real_engines.workers import running_workers
from tests.support.fleet import PATHS

CHAT = CLIENTS["chat-streamed"]


def http_client(door):
    return aiohttp.ClientSession(door.url, headers={"authorization": f"Bearer {door.key}"})


async def read(http, path, body):
    async with http.post(path, json=body) as reply:
        return await reply.text()


@pytest.fixture
async def lone_router(nodes, etcd):
    """It has only the first engine, so a request has nowhere else to go."""
    async with running_replicas(nodes[:1], etcd, "none") as (router, _):
        yield router


@pytest.fixture
async def rambler(tmp_path):
    """With no chat template's marks, the model repeats a repetitive prompt for ever on any API.

    An answer must outlast the 4 s after which SGLang looks whether a silent client has left.
    """
    template = tmp_path / "bare.jinja"
    template.write_text("{% for message in messages %}{{ message['content'] }}{% endfor %}")
    async with Engine(template=template) as engine:
        yield engine


@pytest.fixture
async def ramblers_router(rambler, etcd):
    async with running_replicas([rambler], etcd, "none") as (router, _):
        yield router


async def test_client_that_leaves_ends_its_request_on_every_api(rambler, ramblers_router):
    node, left = rambler, await rambler.metric("num_aborted_requests_total")

    async def is_running():
        return await node.load("used_tokens") > 100  # A health check runs too, with one token.

    async def has_ended():
        return await node.metric("num_aborted_requests_total") >= left and not await is_running()

    async with http_client(ramblers_router) as http:
        for api, stream in itertools.product(PATHS, (True, False)):
            path, body = request(api, "one two " * 60 + "one", 3000, stream=stream)
            reading = asyncio.create_task(read(http, path, body))
            await until(is_running)
            reading.cancel()
            left += 1
            await until(has_ended)
    await node_becomes(
        ramblers_router, node.name, lambda n: (n["state"], n["in_flight"]) == ("up", 0)
    )


async def test_too_long_a_prompt_is_told_why_and_counts_against_no_node(replicas):
    """On Messages and Responses, SGLang says so in a stream that has begun with 200."""
    async with http_client(replicas[0]) as http:
        for api in PATHS:
            for stream in (True, False):
                text = await read(http, *request(api, f"{api} {stream} " * 3000, stream=stream))
                assert "maximum context length" in text, (api, stream)
    assert {node["state"] for node in (await nodes_of(replicas[0])).values()} == {"up"}


async def test_leaving_aborts_no_request_whose_rid_starts_with_ones_own(nodes, lone_router):
    body, path = ENDLESS | {"stream": True}, PATHS["completions"]
    async with (
        http_client(lone_router) as http,
        http.post(path, json=body | {"rid": "job-1", "max_tokens": 200}) as staying,
    ):
        async with http.post(path, json=body | {"rid": "job"}) as leaving:
            await leaving.content.readany()
            await nodes[0].has_load(running=2)
        text = await staying.text()
    assert '"finish_reason":"length"' in text
    await nodes[0].has_load(running=0)


@pytest.mark.parametrize("client", CLIENTS)
async def test_turn_that_meets_a_full_queue_is_served_and_its_home_stays_in(
    nodes, replicas, client
):
    router, conversation = replicas[0], Conversation(CLIENTS[client], seed=f"full {client}")
    first = conversation.say(router, tokens=300)
    [home] = [node for node in nodes if node.name == first.node]
    before = (await nodes_of(router))[home.name]

    async with home.full():
        turn = asyncio.create_task(asyncio.to_thread(conversation.say, router, tokens=20))
        await node_becomes(router, home.name, lambda node: node["state"] != "up" or turn.done())
        state = (await nodes_of(router))[home.name]["state"]
    second = await turn

    after = await node_becomes(router, home.name, lambda node: node["state"] == "up")
    print(f"\n{client} with its home {state}: {second} on {second.node}")
    assert state in ("busy", "up")
    assert after["epoch"] == before["epoch"]
    assert second.node != home.name or second.cached_tokens >= first.prompt_tokens - 1


@pytest.mark.timeout(START_SECONDS + 300, func_only=True)
async def test_restart_moves_sessions_and_the_engine_comes_back_empty(nodes, replicas, etcd):
    router, conversations = replicas[0], [Conversation(CHAT, f"restart {n}") for n in range(6)]
    homes = [conversation.say(router, tokens=200).node for conversation in conversations]
    node = max(nodes, key=lambda node: homes.count(node.name))
    active, idle, *_ = [
        c for c, home in zip(conversations, homes, strict=True) if home == node.name
    ]
    before = (await nodes_of(router))[node.name]

    # The worker is in another cluster, so that the router has to notice by itself.
    async with running_workers([node], new_cluster(etcd)) as workers:
        node.stop()
        assert active.say(router, tokens=20).node != node.name
        await node_becomes(router, node.name, lambda node: node["state"] == "down")
        await node.start()
        await until(lambda: workers[node.name].output.count("following") == 2)
    after = await node_becomes(router, node.name, lambda node: node["state"] == "up")

    turn = idle.say(router, tokens=20)
    [_, record] = await records_of(router, turn.headers["x-kvhome-session"], 2)
    print(f"\nafter a restart: {turn}, {record['causes']}")
    assert after["epoch"] > before["epoch"]
    assert turn.cached_tokens <= TEMPLATE_TOKENS
    assert record["expected_cached_tokens"] <= TEMPLATE_TOKENS
