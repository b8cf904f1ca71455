"""Engines that die, hang or fail, and clients that leave."""

import asyncio
import json
import random

import aiohttp
import anthropic
import openai
import pytest

from harness.processes import until
from kvhome.discovery import checks
from kvhome.fleet.health import STUCK, State
from kvhome.scheduling import deadlines, retries
from tests.support.fleet import PATHS, Conversation, idle, state_of, suspicions, words
from tests.support.meddling import Holding, answers, begin_stream, dies_after, on_posts

pytestmark = pytest.mark.usefixtures("quick_checks")
HI = [{"role": "user", "content": "hi"}]


async def at_home(fleet, engines=3, **settings):
    """A router, a conversation that has had a turn, and its engine."""
    await fleet.add_engines(engines)
    router, conversation = await fleet.router(**settings), Conversation(turn_bytes=200)
    return router, conversation, fleet.engines[(await fleet.say(router, conversation)).node]


def turns_seen(fleet):
    posts = [request for engine in fleet.engines.values() for request in engine.seen]
    return sum(b"Be brief." in request.body for request in posts)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("meddle", [dies_after(None), dies_after(0), answers(500), answers(503)])
async def test_a_failure_before_the_first_byte_is_tried_elsewhere(fleet, meddle, stream):
    router, conversation, home = await at_home(fleet)
    home.meddle = meddle
    assert (await fleet.say(router, conversation, stream=stream)).node != home.name


async def test_with_no_other_node_the_engines_own_error_is_passed_on(fleet):
    router, conversation, home = await at_home(fleet, engines=1)
    home.meddle = answers(503)
    reply = await fleet.post(router, conversation.path, conversation.next_body())
    assert (reply.status, reply.json["error"]["message"]) == (503, "from the engine")


async def ends_quietly(request):
    return await begin_stream(request, 5)


@pytest.mark.filterwarnings("ignore:deprecated")  # what the SDK says of /v1/completions
@pytest.mark.parametrize("meddle", [dies_after(5), on_posts(ends_quietly), Holding(5)])
@pytest.mark.parametrize("api", PATHS)
async def test_a_stream_cut_after_five_tokens_makes_the_sdks_raise(fleet, api, meddle):
    for engine in await fleet.add_engines(2):
        engine.meddle = Holding(5) if isinstance(meddle, Holding) else meddle
    url = f"http://{(await fleet.router(idle_seconds=0.3)).http}"
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k") as one,
        anthropic.AsyncAnthropic(base_url=url, api_key="k") as other,
    ):
        create, prompt = {
            "chat": (one.chat.completions.create, {"messages": HI}),
            "completions": (one.completions.create, {"prompt": "hi"}),
            "responses": (one.responses.create, {"input": "hi"}),
            "messages": (other.messages.create, {"messages": HI, "max_tokens": 9}),
        }[api]
        events = []
        with pytest.raises((openai.APIError, anthropic.APIStatusError), match=r"Node .* failed"):
            async for event in await create(model="sim", stream=True, **prompt):
                events.append(event)
    assert len(events) == 5
    assert (
        sum(
            r.target == PATHS[api] and b'"hi"' in r.body
            for e in fleet.engines.values()
            for r in e.seen
        )
        == 1
    )


async def test_a_cut_stream_is_cut_for_plain_http_clients_too(fleet):
    router, conversation, home = await at_home(fleet)
    home.meddle, received = dies_after(5), b""
    with pytest.raises(aiohttp.ClientPayloadError):
        async for chunk in (await fleet.stream(router, conversation)).content.iter_any():
            received += chunk
    assert b"[DONE]" not in received


@pytest.mark.parametrize(("stream", "tokens"), [(False, None), (True, None), (True, 0), (True, 2)])
async def test_a_client_that_leaves_ends_the_engines_work(fleet, stream, tokens):
    router, conversation, home = await at_home(fleet)
    home.meddle = holding = Holding(tokens)
    asking = asyncio.create_task(fleet.say(router, conversation, stream=stream))
    await until(lambda: holding.open)
    if tokens:
        await until(lambda: not router.router.scheduler.admission.body_bytes)
    asking.cancel()
    await until(lambda: not holding.open and idle(router))
    [branch] = state_of(router).prefixes.branches.values()
    [copy] = branch.copies
    assert copy.node == home.name
    assert (copy.size == branch.sizes[-1]) == bool(tokens)


async def test_500_aborts_in_every_phase_leave_no_load(fleet):
    engines = await fleet.add_engines(3, speed=20)
    router, chance = await fleet.router(), random.Random(7)

    async def abort():
        conversation = Conversation(chance.choice(list(PATHS)), stream=chance.random() < 0.7)
        body = json.dumps(conversation.next_body() | {"max_tokens": 900}).encode()
        request = b"POST %b HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%b"
        request %= (conversation.path.encode(), len(body), body)
        reader, writer = await asyncio.open_connection(*router.http)
        phase = chance.choice(["headers", "body", "sent", "prefill", "output"])
        writer.write(request[: {"headers": 30, "body": -100}.get(phase)])
        if phase == "output" and conversation.fields["stream"]:
            await reader.readuntil(b"data:")
        elif phase != "sent":
            await asyncio.sleep(chance.random() / 50)
        writer.transport.abort()

    for _ in range(10):
        await asyncio.gather(*(abort() for _ in range(50)))
    await until(lambda: idle(router))
    await until(lambda: not any(engine.ranks[0].model.running_requests for engine in engines))
    assert sum(engine.ranks[0].model.counters.aborted_requests for engine in engines) > 50
    assert all(node.health.state is State.UP for node in state_of(router).nodes.values())
    claimed_bytes = sum(b.copies[0].size for b in state_of(router).prefixes.branches.values())
    computed = sum(engine.ranks[0].model.counters.prompt_tokens for engine in engines)
    assert 0 < claimed_bytes / 4 <= computed


async def test_streams_still_count_as_load_after_many_health_checks(fleet):
    engine, holding, paths = await fleet.engine(), Holding(1), []
    engine.meddle = lambda request, handler: (
        paths.append(request.path),
        holding(request, handler),
    )[1]
    router = await fleet.router()
    for _ in range(20):
        await fleet.stream(router, Conversation())
    paths.clear()
    await until(lambda: paths.count("/metrics") > 3)
    assert (await fleet.admin(router, "nodes"))["nodes"][0]["in_flight"] == 20


async def test_client_errors_never_count_against_a_node(fleet):
    router, conversation, home = await at_home(fleet)
    body = conversation.next_body()
    for _ in range(100):
        reply = await fleet.post(router, conversation.path, body | {"max_tokens": 0})
        assert (reply.status, reply.node) == (400, home.name)
    reply = await fleet.post(router, conversation.path, body)
    assert (reply.status, reply.node, reply.reason) == (200, home.name, "home")
    assert not suspicions(router)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hung_engine_with_green_health_is_out_until_it_works_again(
    fleet, stream, router_clock
):
    router_clock.stop()  # so that no healthy engine runs into the short limit
    router, conversation, home = await at_home(fleet, first_token_seconds=0.5)
    node = state_of(router).nodes[home.name]
    home.meddle = holding = Holding()
    asking = asyncio.create_task(fleet.say(router, conversation, stream=stream))
    await until(lambda: holding.open)
    router_clock.advance(5)
    assert (await asking).node != home.name
    assert (node.health.state, node.health.evidence) == (State.FAILING, STUCK)
    assert home.name not in [(await fleet.say(router, Conversation())).node for _ in range(9)]
    holding.release()
    router_clock.resume()
    await until(lambda: node.health.usable)
    assert node.health.joined_at


async def test_a_frozen_engine_gives_up_its_requests_long_before_their_limit(fleet, monkeypatch):
    router, conversation, home = await at_home(fleet, first_token_seconds=1000)
    monkeypatch.setattr(checks, "ANSWER_SECONDS", 0.5)
    monkeypatch.setattr(deadlines, "HUNG_SECONDS", 0.2)
    monkeypatch.setattr(deadlines, "HUNG_STREAM_SECONDS", 0.4)
    home.meddle = Holding(1)
    begun = await fleet.stream(router, conversation)
    home.meddle = lambda request, handler: asyncio.Event().wait()
    assert (await fleet.say(router, conversation)).node != home.name
    assert len(home.seen) == 3  # it did go home first
    assert state_of(router).nodes[home.name].health.state is State.SILENT
    with pytest.raises(aiohttp.ClientPayloadError):
        await begun.read()


async def test_a_long_prefill_is_no_hang_nor_is_a_short_one_behind_it(fleet):
    engine = await fleet.engine(speed=1, prefill_tokens_per_second=3000)
    router = await fleet.router(first_token_seconds=0.1)
    long = Conversation(system=words(30_000, "long"))
    ahead = asyncio.create_task(fleet.say(router, long, stream=True))
    await until(lambda: engine.seen)
    await fleet.say(router, Conversation(turn_bytes=10), stream=True)
    await ahead
    assert state_of(router).nodes[engine.name].health.state is State.UP


async def test_an_engine_that_fails_everything_behind_green_health_is_taken_out(fleet):
    broken, _ = await fleet.add_engines(2)
    router = await fleet.router()
    broken.meddle, node = answers(500), state_of(router).nodes[broken.name]
    await until(
        lambda: _after(
            fleet.say(router, Conversation()), lambda: node.health.state is State.FAILING
        )
    )
    broken.meddle = None
    await until(lambda: node.health.usable)


async def _after(work, condition):
    await work
    return condition()


@pytest.mark.parametrize("says_so_first", [False, True])
async def test_a_prompt_that_kills_engines_gets_two_however_it_is_retried(
    fleet, etcd, says_so_first
):
    engines, stopping = await fleet.add_engines(6), {}

    def fragile(engine):
        async def meddle(request, handler):
            if b"poison" not in await request.read():
                return await handler(request)
            if not says_so_first:
                request.transport.abort()
            stopping.setdefault(engine, []).append(asyncio.create_task(engine.stop()))
            return await answers(500)(request, handler)

        return meddle

    for engine in engines:
        engine.meddle = fragile(engine)
    routers = [await fleet.router(etcd=etcd.endpoint) for _ in range(2)]
    body = Conversation(system="poison").next_body()
    assert (await fleet.post(routers[0], PATHS["chat"], body)).status in (500, 502)
    await until(
        lambda: sum(len(r.suspects) for r in state_of(routers[1]).store.replicas.values()) == 2
    )
    for router in routers * 2:
        assert (await fleet.post(router, PATHS["chat"], body)).status == 422
        await fleet.say(router, Conversation())
    assert len(stopping) == 2


async def test_one_death_or_a_few_resets_bar_no_prompt(fleet):
    router, conversation, _ = await at_home(fleet)
    engines, body = list(fleet.engines.values()), conversation.next_body()
    for engine in engines:
        engine.meddle = Holding()
    same = asyncio.gather(*(fleet.post(router, conversation.path, body) for _ in range(4)))
    await until(lambda: sum(engine.meddle.open for engine in engines) == 4)
    # However the four are placed on three engines, one has at least two.
    await max(engines, key=lambda engine: engine.meddle.open).stop()
    for engine in engines:
        engine.meddle.release()
    assert [reply.status for reply in await same] == [200] * 4
    for meddle, status in ((dies_after(None), 502), (None, 200)):
        for engine in fleet.engines.values():
            engine.meddle = meddle
        assert (await fleet.post(router, conversation.path, body)).status == status


async def test_a_stream_is_cut_even_if_one_of_its_choices_had_finished(fleet):
    async def one_of_two(request):
        response = await begin_stream(request, 2)
        await response.write(b'data: {"choices":[{"index":1,"finish_reason":"stop"}]}\n\n')
        request.transport.close()
        return response

    router, conversation, home = await at_home(fleet)
    home.meddle = on_posts(one_of_two)
    with pytest.raises(aiohttp.ClientPayloadError):
        await (await fleet.stream(router, conversation, n=2)).read()


async def test_retries_stay_within_their_budget(fleet, monkeypatch):
    monkeypatch.setattr(retries, "MAX_SAVED_RETRIES", 5)
    for engine in await fleet.add_engines(3):
        engine.meddle = answers(500)
    router = await fleet.router()
    for _ in range(50):
        assert (await fleet.post(router, PATHS["chat"], Conversation().next_body())).status == 500
    assert 50 < turns_seen(fleet) <= 50 + 5 + 50 * retries.RETRIES_PER_REQUEST


async def test_if_every_node_looks_unhealthy_they_are_still_tried(fleet):
    async def sick(request, handler):
        return (
            aiohttp.web.Response(status=503)
            if request.path == "/health"
            else await handler(request)
        )

    for engine in await fleet.add_engines(2):
        engine.meddle = sick
    router = await fleet.router()
    assert all(not node.health.usable for node in state_of(router).nodes.values())
    await fleet.say(router, Conversation())


async def test_with_every_engine_gone_the_answer_is_a_503_to_retry(fleet):
    router, conversation, _ = await at_home(fleet)
    for engine in fleet.engines.values():
        await engine.stop()
    await until(lambda: all(not node.health.usable for node in state_of(router).nodes.values()))
    reply = await fleet.post(router, conversation.path, conversation.next_body())
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")


async def test_engines_that_restart_in_turn_bar_no_innocent_prompt(fleet, router_clock):
    engines, holding = await fleet.add_engines(4), Holding()
    for engine in engines:
        engine.meddle = holding
    router, statuses = await fleet.router(), []

    async def insist(body):
        status = None
        while status not in (200, 422):
            status = (await fleet.post(router, PATHS["chat"], body)).status
            statuses.append(status)

    asking = asyncio.gather(*(insist(Conversation(stream=True).next_body()) for _ in range(12)))
    for engine in engines[:3]:
        await until(lambda: holding.open == 12)
        router_clock.advance(5)  # so that no retry has only just arrived
        await engine.stop()
        node = state_of(router).nodes[engine.name]
        await until(lambda node=node: node.health.state is State.DOWN)
    await until(lambda: holding.open == 12 or 422 in statuses)
    holding.release()
    await asking
    assert statuses.count(200) == 12 and 422 not in statuses


@pytest.mark.parametrize(
    ("slow_paths", "engines"), [(["/health"], 2), (["/health", "/v1/models"], 1)]
)
async def test_a_slow_check_alone_cuts_no_request(fleet, monkeypatch, slow_paths, engines):
    monkeypatch.setattr(checks, "ANSWER_SECONDS", 0.3)
    monkeypatch.setattr(deadlines, "HUNG_SECONDS", 0.01)
    router, conversation, home = await at_home(fleet, engines)
    holding, node, missed = Holding(), state_of(router).nodes[home.name], []

    def compiling(request, handler):
        if request.path not in slow_paths:
            return holding(request, handler)
        missed.append(request.path)
        return asyncio.Event().wait()

    home.meddle = compiling
    asking = asyncio.create_task(fleet.say(router, conversation, stream=True))
    await until(lambda: missed.count("/health") > 5)
    assert node.health.state is (State.BUSY if engines == 2 else State.SILENT)
    holding.release()
    assert (await asking).node == home.name and turns_seen(fleet) == 2
