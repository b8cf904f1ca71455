"""More than there is room for, and the limits on one request."""

import asyncio
import gzip
import json
import time

import aiohttp
import grpc
import pytest

from harness.processes import until
from kvhome.edge import http_server
from kvhome.plumbing import clock
from kvhome.prompt.body import MAX_BODY_BYTES, MAX_MESSAGES
from kvhome.request import router as path
from kvhome.request.parser_process import ParserProcess
from kvhome.v1 import router_pb2 as pb
from tests.support.fleet import PATHS, Conversation, idle, suspicions, words
from tests.support.meddling import ANSWER, DONE, TOKENS, Holding, begin_stream, on_posts

CHAT = PATHS["chat"]


async def test_when_the_router_is_full_running_sessions_go_before_new_ones(fleet):
    engine = await fleet.engine()
    router, running = await fleet.router(max_requests=10), Conversation()
    await fleet.say(router, running)
    engine.meddle = holding = Holding(1)
    for _ in range(9):
        assert (await fleet.stream(router, Conversation())).status == 200

    refused = await fleet.stream(router, Conversation())
    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
    assert (await fleet.stream(router, running)).status == 200
    assert (await fleet.stream(router, running)).status == 503
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await (await fleet.stub(router)).Locate(pb.Request(model="sim", token_ids=[1]))
    assert raised.value.code().name == "UNAVAILABLE"
    assert raised.value.trailing_metadata()["retry-after"] == "1"
    assert (await fleet.request("GET", router.http, "/healthz")).status == 200
    holding.release()
    await until(lambda: idle(router))
    await fleet.say(router, Conversation())


async def test_when_the_fleet_is_full_running_sessions_go_before_new_ones(
    fleet, quick_checks, router_clock
):
    router_clock.stop()
    engine = await fleet.engine()
    router, running = await fleet.router(), Conversation(turn_bytes=4000)
    await fleet.say(router, running, stream=True)
    engine.meddle = holding = Holding()
    ahead = asyncio.create_task(fleet.stream(router, Conversation(system=words(400_000, "long"))))
    await until(lambda: holding.open)
    scheduler = router.router.scheduler
    wait_seconds = scheduler.placer.wait_seconds("sim", router_clock.now())
    admission = scheduler.admission
    admission.limits = admission.limits._replace(wait_seconds=wait_seconds * 0.35)
    router_clock.advance(wait_seconds * 0.12)
    await until(lambda: scheduler.deadlines.longest_wait_seconds > wait_seconds * 0.11)

    refused = await fleet.post(router, CHAT, Conversation().next_body())
    assert refused.status == 503
    assert int(refused.headers["retry-after"]) > 1
    admitted = asyncio.create_task(fleet.say(router, running))
    await until(lambda: len(engine.seen) == 3)
    ahead.cancel()
    holding.release()
    await admitted


async def test_bodies_count_against_memory_only_until_their_first_token(fleet):
    engine = await fleet.engine()
    router = await fleet.router(body_memory_mb=1)
    engine.meddle = Holding(1)
    for _ in range(5):
        assert (await fleet.stream(router, Conversation(turn_bytes=600_000))).status == 200
    engine.meddle = holding = Holding()
    waiting = asyncio.create_task(fleet.stream(router, Conversation(turn_bytes=600_000)))
    await until(lambda: holding.open)
    assert (await fleet.stream(router, Conversation(turn_bytes=600_000))).status == 503
    waiting.cancel()


class Flood:
    """An answer far larger than all the buffers on its way."""

    events, padding = 3000, b": " + b"." * 20_000 + b"\n"

    def __init__(self):
        self.sent, self.writing = 0, True

    async def __call__(self, request):
        try:
            response = await begin_stream(request)
            for self.sent in range(1, self.events + 1):  # noqa: B020
                await response.write(self.padding + b": %d\n" % self.sent + TOKENS[CHAT])
                await asyncio.sleep(0)
            await response.write(DONE)
            return response
        finally:
            self.writing = False


async def test_a_slow_reader_slows_only_its_own_stream_and_loses_nothing(fleet):
    engine, flood = await fleet.engine(), Flood()
    router = await fleet.router()
    engine.meddle = on_posts(flood)
    slow = await fleet.stream(router, Conversation())
    engine.meddle = None
    before = -1
    while before != flood.sent:
        before = flood.sent
        await fleet.say(router, Conversation(), stream=True, max_tokens=500)
    assert flood.sent < flood.events / 2
    events = (flood.padding + b": %d\n" % n + TOKENS[CHAT] for n in range(1, flood.events + 1))
    assert await slow.read() == b"".join(events) + DONE


async def test_a_client_that_never_reads_is_dropped_and_the_node_not_blamed(fleet, quick_checks):
    engine, flood = await fleet.engine(), Flood()
    router = await fleet.router(idle_seconds=0.5)
    engine.meddle = on_posts(flood)
    await fleet.stream(router, Conversation())
    await until(lambda: idle(router) and not flood.writing)
    assert flood.sent < flood.events
    assert not suspicions(router)


@pytest.mark.parametrize("sent_as", ["plain", "chunked", "gzip"])
async def test_a_body_over_the_limit_is_refused(fleet, sent_as):
    engine = await fleet.engine()
    router, megabyte = await fleet.router(), b" " * 2**20

    async def chunks():
        for _ in range(MAX_BODY_BYTES // 2**20 + 1):
            yield megabyte

    data, headers = {
        "plain": (b"", {"content-length": str(MAX_BODY_BYTES + 1)}),
        "chunked": (chunks(), {}),
        "gzip": (gzip.compress(megabyte * 65, 1), {"content-encoding": "gzip"}),
    }[sent_as]
    async with fleet.http.post(f"http://{router.http}{CHAT}", data=data, headers=headers) as reply:
        assert reply.status == 413
        assert "64 MiB" in (await reply.json())["error"]["message"]
    assert not engine.seen


async def test_a_body_at_the_limit_is_read_while_other_requests_go_on(fleet, monkeypatch):
    handed_over, released, run = asyncio.Event(), asyncio.Event(), ParserProcess.run

    async def held(*arguments):
        handed_over.set()
        await released.wait()
        return await run(*arguments)

    monkeypatch.setattr(ParserProcess, "run", held)
    engine = await fleet.engine()
    router = await fleet.router()
    engine.meddle = on_posts(lambda request: _async(aiohttp.web.json_response(ANSWER)))
    body = json.dumps(Conversation(turn_bytes=MAX_BODY_BYTES - 1000).next_body()).encode()
    large = asyncio.create_task(fleet.post(router, CHAT, body.ljust(MAX_BODY_BYTES)))
    await until(handed_over.is_set)
    assert router.router.scheduler.admission.body_bytes == MAX_BODY_BYTES
    await fleet.say(router, Conversation())
    assert len(engine.seen) == 1  # the small one has overtaken it
    released.set()
    assert (await large).status == 200
    assert len(engine.seen[1].body) == MAX_BODY_BYTES


async def _async(value):
    return value


def nested(depth):
    return b'{"content":[' * (depth // 2) + b'"a"' + b"]}" * (depth // 2)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (nested(200), None),
        (nested(900), "nested too deeply"),
        (nested(100_000), "nested too deeply"),
        (b",".join([b'{"role":"user"}'] * MAX_MESSAGES), None),
        (b",".join([b"{}"] * (MAX_MESSAGES + 1)), f"length <= {MAX_MESSAGES}"),
    ],
    ids=["deep", "too deep", "far too deep", "many", "too many"],
)
async def test_the_limits_on_depth_and_on_messages(fleet, messages, cause):
    (await fleet.engine()).meddle = on_posts(
        lambda request: _async(aiohttp.web.json_response(ANSWER))
    )
    reply = await fleet.post(
        await fleet.router(), CHAT, b'{"model":"sim","messages":[%b]}' % messages
    )
    assert reply.status == (400 if cause else 200)
    assert (cause or "").encode() in reply.body


async def test_the_limit_on_a_header(fleet):
    await fleet.engine()
    router = await fleet.router()
    for size, status in ((30_000, 200), (40_000, 400)):
        reply = await fleet.request(
            "GET", router.http, "/v1/models", headers={"cookie": "a" * size}
        )
        assert reply.status == status


@pytest.mark.parametrize(
    ("limit", "sent", "answer"),
    [
        ((http_server, "HEADER_SECONDS"), b"host: a\r\n", b""),
        ((path, "BODY_SECONDS"), b"host: a\r\ncontent-length: 9\r\n\r\n{", b"HTTP/1.1 408"),
    ],
    ids=["head", "body"],
)
async def test_a_request_that_never_finishes_arriving_is_ended(
    fleet, monkeypatch, limit, sent, answer
):
    monkeypatch.setattr(*limit, 0.1)
    await fleet.engine()
    reader, writer = await asyncio.open_connection(*(await fleet.router()).http)
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\n" + sent)
    assert await reader.read(12) == answer
    writer.close()


async def test_a_stream_that_goes_on_for_half_an_hour_is_not_cut(fleet, quick_checks, monkeypatch):
    engine, skipped, real = await fleet.engine(), [0], time.monotonic
    # This moves the event loop's timers too, which `router_clock` does not.
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])

    async def slowly(request):
        response = await begin_stream(request)
        [attempt] = router.router.scheduler.deadlines.watched
        for _ in range(18):
            written_at = clock.now()
            await response.write(TOKENS[CHAT])
            await until(lambda at=written_at: attempt.progress.heard_at > at)
            skipped[0] += 100
        await response.write(DONE)
        return response

    router = await fleet.router()
    engine.meddle, url = on_posts(slowly), f"http://{router.http}{CHAT}"
    body = Conversation(stream=True).next_body()
    async with fleet.http.post(url, json=body, timeout=aiohttp.ClientTimeout()) as response:
        assert await response.read() == TOKENS[CHAT] * 18 + DONE
