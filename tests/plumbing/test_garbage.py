"""What is frozen is spared for a time, so it must hold no body, and be looked at in the end."""

import asyncio
import gc
import json
import weakref

import pytest

from harness.processes import until
from kvhome.edge import http_server
from kvhome.plumbing import garbage
from kvhome.scheduling.attempt import Attempt
from kvhome.scheduling.request import Request
from tests.support.edges import EDGES
from tests.support.fleet import Conversation, idle
from tests.support.meddling import Holding, answers, dies_after


class Cycle:
    def __init__(self):
        self.itself = self


async def test_a_survivor_is_passed_over_until_no_request_is_open(monkeypatch):
    monkeypatch.setattr(garbage, "FREEZE_SECONDS", 0)
    monkeypatch.setattr(garbage, "MIN_FREEZES", 2)
    left = weakref.ref(survivor := Cycle())
    collecting = asyncio.create_task(garbage.collect_when_quiet(open_requests := ["a stream"]))
    try:
        await asyncio.sleep(0)
        del survivor
        for _ in range(10):
            await asyncio.sleep(0)
        assert left()
        open_requests.clear()
        await until(lambda: not left())
    finally:
        collecting.cancel()
        gc.unfreeze()


async def test_what_a_busy_spell_made_is_not_left_for_one_long_collection(monkeypatch):
    monkeypatch.setattr(garbage, "FREEZE_SECONDS", 0)
    collecting = asyncio.create_task(garbage.collect_when_quiet(range(garbage.QUIET_REQUESTS + 1)))
    try:
        await asyncio.sleep(0)
        survivor = Cycle()
        assert any(each is survivor for each in gc.get_objects())
        for _ in range(3):
            await asyncio.sleep(0)
        assert not any(each is survivor for each in gc.get_objects())
    finally:
        collecting.cancel()
        gc.unfreeze()


@pytest.mark.parametrize("edge", ["http", "generate", "picker"])
@pytest.mark.parametrize("leaver", ["client", "engine"])
async def test_a_request_that_ends_badly_leaves_no_body_in_a_cycle(fleet, edge, leaver):
    engine, router = await fleet.engine(), await fleet.router(picker_listen="127.0.0.1:0")
    engine.meddle = holding = Holding()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        saying = EDGES[edge](fleet, router).say(Conversation(turn_bytes=200_000))
        asking = asyncio.create_task(saying)
        await until(lambda: holding.open)
        await engine.stop() if leaver == "engine" else asking.cancel()
        await asyncio.gather(asking, return_exceptions=True)
        await until(lambda: idle(router))
        del asking, saying
        gc.collect()
        holders = [repr(each)[:200] for each in gc.garbage if is_ours(each) and holds_body(each)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert holders == []


@pytest.mark.parametrize("meddle", [None, Holding(), Holding(2), dies_after(2), answers(500)])
async def test_no_ending_leaves_a_connection_a_request_or_a_task_in_a_cycle(fleet, meddle):
    engine, router = await fleet.engine(), await fleet.router()
    engine.meddle, body = meddle, json.dumps(Conversation(stream=True).next_body()).encode()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        reader, writer = await asyncio.open_connection(*router.http)
        writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nconnection: close\r\n")
        writer.write(b"content-length: %d\r\n\r\n%b" % (len(body), body))
        await (until(lambda: meddle.open) if isinstance(meddle, Holding) else reader.read())
        writer.close()
        await until(lambda: idle(router))
        gc.collect()
        left = {type(each) for each in gc.garbage if is_of_a_request(each)}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert left == set()


def is_of_a_request(thing):
    """What earlier tests have left may turn up too, but none of that is on this test's loop."""
    if isinstance(thing, asyncio.Task):
        return thing.get_loop() is asyncio.get_running_loop()
    return isinstance(thing, http_server._Connection | Request | Attempt)


def is_ours(thing):
    frame = getattr(thing, "f_globals", {})
    return frame.get("__name__", type(thing).__module__).startswith("kvhome.")


def holds_body(thing):
    return any(isinstance(each, bytes) and len(each) > 100_000 for each in gc.get_referents(thing))
