"""The rewrites in front of simulated engines whose templates want the system prompt first."""

import json

import pytest

from harness.processes import until
from kvhome_workers.simulated.pool import SharedPool
from tests.insight.admin import labels, session
from tests.support.edges import EDGES
from tests.support.spoilers import CHAT_APIS, CLOCK, REPAIRS, WAYS, Agent

ANY_PICKER = {"picker_listen": "127.0.0.1:0"}


async def hit_rate(edge, engine, agent):
    """Of the turns after the first."""
    counters = engine.ranks[0].model.counters
    assert (await edge.say(agent)).status == 200
    cached, tokens = counters.local_tokens, counters.prompt_tokens
    for _ in range(4):
        assert (await edge.say(agent)).status == 200
    return (counters.local_tokens - cached) / (counters.prompt_tokens - tokens)


@pytest.mark.parametrize("edge", ["http", "generate", "picker"])
@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_a_spoilt_conversation_gets_the_hits_of_a_clean_one(fleet, dialect, edge):
    engine = await fleet.engine(dialect=dialect, system_first=True, block_size=16)
    edge = EDGES[edge](fleet, await fleet.router(**REPAIRS, **ANY_PICKER))
    for api in CHAT_APIS:
        clean = await hit_rate(edge, engine, Agent(api))
        assert clean > 0.85
        for way in WAYS:
            assert await hit_rate(edge, engine, Agent(api, way)) > 0.97 * clean, (api, way)


@pytest.mark.parametrize(
    ("dialect", "way"),
    [("sglang", "billing-line"), *(("vllm", way) for way in WAYS if way != "billing-line")],
)
async def test_unrepaired_each_loses_much(fleet, dialect, way):
    engine = await fleet.engine(dialect=dialect, system_first=True, block_size=16)
    edge = EDGES["http"](fleet, await fleet.router(keep_billing_line=True))
    assert await hit_rate(edge, engine, Agent("messages", way, 200, 2000)) < 0.2


async def test_a_repaired_turn_says_so_and_is_no_break(fleet):
    await fleet.engine(block_size=16)
    router, agent = await fleet.router(volatile_line=(CLOCK,)), Agent("chat", "volatile-line")
    replies = [await fleet.say(router, agent) for _ in range(8)]
    turns = (await session(fleet, router, replies[0].session, 8))["turns"]
    assert labels(turns) == ["first"] + ["append"] * 7
    assert {tuple(turn["rewrites"]) for turn in turns} == {("volatile-line",)}


async def test_a_tenant_may_choose_its_own(fleet, tmp_path):
    engine, path = await fleet.engine(), tmp_path / "tenants.yaml"
    path.write_text(
        "usual: {keys: a}\nnone: {keys: b, rewrite: []}\n"
        f"clock: {{keys: c, rewrite: [], volatile-line: '{CLOCK}'}}"
    )
    router, seen = await fleet.router(tenants=path, rewrite=("tool-order",)), {}
    for key in "abc":
        await fleet.say(router, Agent("messages"), {"x-api-key": key})
        body = json.loads(engine.seen[-1].body)
        seen[key] = body["tools"][0]["name"], "The time" in str(body["system"])
    assert seen == {"a": ("grep", True), "b": ("read", True), "c": ("read", False)}


@pytest.mark.parametrize(
    ("api", "path"), [("messages", "/v1/messages/count_tokens"), ("chat", "/tokenize")]
)
@pytest.mark.parametrize("way", WAYS)
async def test_a_count_is_of_the_prompt_that_would_be_sent(fleet, api, path, way):
    engine = await fleet.engine()
    router, agent = await fleet.router(**REPAIRS), Agent(api, way)
    body = agent.next_body()
    for target in (agent.path, path):
        assert (await fleet.post(router, target, body)).status == 200
    assert engine.seen[0].body == engine.seen[1].body != json.dumps(body).encode()


async def test_a_warm_up_is_of_the_repaired_prompt(fleet):
    await fleet.add_engines(2, pool=SharedPool(), dialect="sglang")
    router, agent = await fleet.router(pool="warmup"), Agent("messages", "billing-line")
    home = (await fleet.say(router, agent)).node
    await fleet.admin(router, f"nodes/{home}/drain", "PUT")
    [other] = [engine for engine in fleet.engines.values() if engine.name != home]
    await until(lambda: other.seen)
    assert b"billing" not in other.seen[0].body


async def test_route_makes_no_edit_and_so_records_none(fleet):
    await fleet.engine()
    router = await fleet.router(**REPAIRS)
    reply = await EDGES["route"](fleet, router).say(Agent("messages", "billing-line"))
    assert (await session(fleet, router, reply.session, 1))["turns"][0]["rewrites"] == []
