"""Requests that reach no node are on record, with their tenants and their whole waits."""

import asyncio
from contextlib import suppress

import grpc
import pytest

from harness.processes import until
from kvhome.admin.client import Admin
from kvhome.cli.report import report
from kvhome.cli.request import request
from kvhome.request.response import ResponseStream
from kvhome.request.router import Router
from tests.insight.made_up import write
from tests.support.edges import EDGES
from tests.support.fleet import PATHS, Conversation, idle
from tests.support.meddling import Holding

KEY = {"x-api-key": "k"}


async def found(fleet, router, id):
    return (await fleet.admin(router, f"search?id={id}"))["requests"]


async def test_a_tenants_refusals_are_in_its_bill_and_can_be_looked_up(fleet, tmp_path, capsys):
    await fleet.engine()
    tenants = write(tmp_path / "tenants", "a: {keys: k, requests-per-minute: 1}")
    router = await fleet.router(tenants=tenants, turn_log=tmp_path / "log")
    body = Conversation().next_body()
    *_, refusal, reply = [
        await fleet.post(router, PATHS["chat"], body, headers)
        for headers in [KEY] * 26 + [{"x-api-key": "wrong"}]
    ]
    await fleet.request("GET", router.http, "/v1/models", None, KEY)
    [row] = (await fleet.admin(router, "bill"))["rows"]
    assert [row["figures"][name] for name in ("turns", "refused", "abandoned")] == [1, 25, 0]
    assert await found(fleet, router, reply.headers["x-request-id"]) == []

    admin = Admin(admin=str(router.admin))
    await request(refusal.headers["x-request-id"], admin=admin)
    await report(admin=admin)
    printed = " ".join(capsys.readouterr().out.split())
    for fact in ("refused in", "Tenant a", "429: This tenant may use 1 requests", "25 refused"):
        assert fact in printed
    await fleet.stop(router)
    assert len((tmp_path / "log").read_text().splitlines()) == 1


async def test_a_client_that_leaves_the_queue_and_comes_back_has_its_whole_wait(fleet):
    engine, router = await fleet.engine(cache_tokens=20_000), await fleet.router()
    engine.meddle = holding = Holding(tokens=1)
    await fleet.stream(router, Conversation(turn_bytes=60_000))
    body, waits = Conversation(turn_bytes=60_000).next_body(), router.router.scheduler.queue.waits

    async def queued(id):
        sent = asyncio.create_task(fleet.post(router, PATHS["chat"], body, {"x-request-id": id}))
        await until(lambda: waits)
        await asyncio.sleep(0.3)
        return sent

    (await queued("first")).cancel()
    await until(lambda: not waits)
    (await queued("second")).cancel()
    holding.release()
    await until(lambda: idle(router))
    [first], [second] = await found(fleet, router, "first"), await found(fleet, router, "second")
    assert (first["result"], first["node"], first["model"]) == ("abandoned", "", "sim")
    assert first["wait_seconds"] >= 0.3
    assert second["earlier_wait_seconds"] >= first["wait_seconds"] - 0.01
    assert sum(phase["seconds"] for phase in first["phases"]) == pytest.approx(
        first["total_seconds"]
    )


@pytest.mark.parametrize("edge", ["http", "generate", "picker"])
@pytest.mark.parametrize("broken", [(Router, "read"), (ResponseStream, "_end")])
async def test_an_error_in_the_router_is_on_record_as_its_own_and_is_free(
    fleet, monkeypatch, edge, broken
):
    def fail(*_, **__):
        raise ZeroDivisionError

    await fleet.engine()
    router = await fleet.router(picker_listen="127.0.0.1:0")
    monkeypatch.setattr(*broken, fail)
    with suppress(grpc.aio.AioRpcError):
        await EDGES[edge](fleet, router).say(Conversation(stream=True), {"x-request-id": "r"})
    await until(lambda: idle(router))

    [record] = await found(fleet, router, "r")
    assert (record["status"], record["refusal"]) == (500, "Internal error.")
    [row] = (await fleet.admin(router, "bill"))["rows"]
    figures = row["figures"]
    assert figures["refused"] + figures["failed"] == 1
    assert figures["abandoned"] == figures["input_tokens"] == figures["output_tokens"] == 0
    assert router.router.refusals_by_status[500] == figures["refused"]
