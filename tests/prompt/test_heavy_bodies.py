"""A body that is slow to read is read off the event loop, and tenants take turns there."""

import asyncio
import gzip
import json
from contextlib import closing

import pytest

from kvhome.errors import Refusal
from kvhome.prompt.api import Api
from kvhome.prompt.fingerprint import Key
from kvhome.prompt.limits import MAX_VALUES
from kvhome.prompt.parsed import parse_request
from kvhome.request.parser import Parser
from tests.support.fleet import PATHS, Conversation

MANY = 300_000
KEYS = b",".join(b'"%x":1' % number for number in range(MANY // 2))


def body_with(fields):
    return b'{"model":"sim","messages":[],"prompt":"",%b}' % fields


def many(value, count=MANY):
    return b",".join([value] * count)


HEAVY = {
    "content": b'"messages":[{"content":[%b]}]' % many(b"{}"),
    "content of a small body": b'"messages":[{"content":[%b]}]' % many(b"0", 50_000),
    "messages of a small body": b'"messages":[%b]' % many(b"{}", 20_000),
    "system messages": b'"messages":[%b]' % many(b'{"role":"system"}', 20_000),
    "tool calls": b'"messages":[{"tool_calls":[%b]}]' % many(b"{}", 50_000),
    "a tool's schema": b'"tools":[{"parameters":[%b]}]' % many(b"[]"),
    "metadata": b'"metadata":{%b}' % KEYS,
    "nesting without commas": b'"documents":[%b]' % many(b"[" * 100 + b"]" * 100, 3000),
    "long numbers": b'"documents":[%b]' % many(b"9" * 4000, 200),
    "token ids": b'"prompt":[%b]' % many(b"1"),
    "an unknown field": b'"unknown":[%b]' % many(b"0"),
    "top-level keys": KEYS,
}


@pytest.fixture
def parser():
    with closing(Parser([])) as parser:
        yield parser


async def lets_others_run(reading):
    others = []
    asyncio.get_running_loop().call_soon(others.append, "ran")
    await reading
    return bool(others)


async def test_many_small_values_anywhere_in_a_body_do_not_hold_up_the_loop(parser):
    for place, fields in HEAVY.items():
        assert await lets_others_run(parser.parse(Api.CHAT, body_with(fields), {}, Key())), place
    assert await lets_others_run(parser.address(None, body_with(KEYS), Key()))


async def test_a_long_conversation_is_read_elsewhere_once_and_on_the_loop_after_that(parser):
    conversation, elsewhere = Conversation(turn_bytes=200), []
    for _ in range(3000):
        conversation.next_body()
    for _ in range(3):
        body = json.dumps(conversation.next_body()).encode()
        elsewhere.append(await lets_others_run(parser.parse(Api.CHAT, body, {}, Key())))
    assert elsewhere == [True, False, False]
    whole = parse_request(Api.CHAT, body, {}, Key(), [])
    assert await parser.parse(Api.CHAT, body, {}, Key()) == whole


async def test_punctuation_in_text_is_not_taken_for_values(parser):
    body = json.dumps({"model": "m", "prompt": '\\",[' * MAX_VALUES}).encode()
    assert (await parser.parse(Api.COMPLETIONS, body, {}, Key())).prompt.size == 4 * MAX_VALUES


@pytest.mark.parametrize("leaves", [False, True])
async def test_a_tenant_waits_for_only_one_of_anothers_heavy_bodies(parser, leaves):
    body = body_with(HEAVY["token ids"])

    def read(tenant):
        return asyncio.create_task(parser.parse(Api.COMPLETIONS, body, {}, Key(tenant)))

    flood, other = [read(b"flood") for _ in range(10)], read(b"other")
    await asyncio.sleep(0)
    if leaves:
        flood[0].cancel()
    assert (await other).prompt.tokens == MANY
    assert [task.done() for task in flood] == [True] + [False] * 9
    await asyncio.gather(*flood[1:])


async def test_a_refused_body_leaves_the_process_free_for_the_next(parser):
    with pytest.raises(Refusal, match="length <= 20000"):
        await parser.parse(Api.CHAT, body_with(b'"messages":[%b]' % many(b"{}")), {}, Key())
    assert (await parser.address(None, body_with(KEYS), Key())).model == "sim"


async def test_a_body_past_a_limit_gets_its_cause_and_reaches_no_engine(fleet):
    engine = await fleet.engine()
    router = await fleet.router()
    images = b'"messages":[{"content":[%b]}]' % many(b'{"type":"image"}', 200_000)
    values = b'"metadata":{"a":[%b]}' % many(b"0", MAX_VALUES)
    model = b'"model":"%b"' % (b"m" * 2_000_000)
    for path, fields, status, cause in [
        (PATHS["chat"], images, 400, b"2,000 media blocks"),
        (PATHS["chat"], values, 413, b"2,000,000 JSON keys and values"),
        (PATHS["chat"], model, 400, b"length <= 256"),
        ("/v1/embeddings", values, 413, b"2,000,000 JSON keys and values"),
        ("/v1/embeddings", model, 400, b"length <= 256"),
    ]:
        packed = gzip.compress(body_with(fields), 1)
        reply = await fleet.post(router, path, packed, {"content-encoding": "gzip"})
        assert (reply.status, cause in reply.body) == (status, True)
    assert not engine.seen
    await fleet.say(router, Conversation())
