"""What the last release wrote opens whole. `tests.real_upgrade.record` made the files."""

import gzip
import json
import re
from pathlib import Path

import pytest
from aiohttp import web

from harness.processes import kvhome, until
from kvhome.cluster import records
from kvhome.placement.store import KINDS
from tests.support.mirrors import ROOT

RECORDED = Path(__file__).parents[1] / "recorded" / "released"
VALUES = {
    key: bytes.fromhex(value)
    for key, value in json.loads((RECORDED / "etcd.json").read_text()).items()
}
RECORDS = {key: value for key, value in VALUES.items() if key != records.SECRET_KEY}
RELEASED_FOLDERS = {
    *("branches", "evictions", "nodes", "policy", "prefixes"),
    *("rates", "replicas", "responses", "workers"),
}


def test_every_record_decodes_and_encodes_back_to_the_same_key_and_bytes():
    decoded = {key: records.decode(key, value) for key, value in RECORDS.items()}
    assert {KINDS[type(record)].folder for record in decoded.values()} == RELEASED_FOLDERS
    for key, record in decoded.items():
        record.DiscardUnknownFields()  # which would otherwise be written back unread
        assert records.key_of(record) == records.key_of(records.named_by(key)) == key
        encoded, value = records.encode(record), RECORDS[key]
        if key.startswith(("rates/", "replicas/")):
            # Each process writes the entries of a protobuf map in an order of its own.
            assert records.decode(key, encoded) == record
            encoded, value = sorted(encoded), sorted(value)
        assert encoded == value, key


async def started_long_ago(request, handler):
    """An engine that had started since the recording would be taken to have lost its cache."""
    response = await handler(request)
    if request.path != "/metrics":
        return response
    return web.Response(
        body=re.sub(rb"(?m)^(process_start_time_seconds) .*", rb"\1 1", response.body)
    )


async def test_a_router_on_those_records_sends_their_conversations_home(fleet, etcd):
    for key, value in VALUES.items():
        await etcd.put(ROOT + key, value)
    engines = {name: await fleet.engine() for name in "abc"}
    for engine in engines.values():
        engine.meddle = started_long_ago
    nodes = tuple(f"{engine.url},name={name}" for name, engine in engines.items())
    router = await fleet.router(etcd=etcd.endpoint, node=nodes, tenants=RECORDED / "tenants.yaml")

    assert b"kvhome_etcd_unreadable_total 0.0" in (
        (await fleet.request("GET", router.admin, "/metrics")).body
    )
    assert {records.key_of(each) for each in router.state.store.records()} >= set(RECORDS)
    view = await fleet.admin(router, "nodes")
    assert view["policy"] == "hash"
    assert [node["name"] for node in view["nodes"] if node["drain"]] == ["c"]

    # The recorded replicas are gone, so their leases would have ended.
    for key in (key for key in RECORDS if key.startswith("replicas/")):
        await etcd.ctl("del", ROOT + key)
    await until(lambda: len(router.state.store.replicas) == 1)
    await fleet.admin(router, "policy/priced", "PUT")
    recorded = json.loads(gzip.decompress((RECORDED / "next_requests.json.gz").read_bytes()))
    for each in recorded["conversations"]:
        reply = await fleet.post(router, each["path"], each["body"], each["headers"])
        assert (reply.status, reply.reason) == (200, "home")
        assert (reply.node, reply.session) == (each["home"], each["session"])

    response = recorded["response"]
    body = {"model": "sim", "input": "Go on.", "previous_response_id": response["id"]}
    await fleet.post(router, "/v1/responses", body, response["headers"])
    assert response["id"].encode() in engines[response["home"]].seen[-1].body


def assert_has_all_of(found, released, where="report"):
    """Later releases may add keys."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_has_all_of(found[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        for index, pair in enumerate(zip(found, released, strict=True)):
            assert_has_all_of(*pair, f"{where}[{index}]")
    else:
        assert found == (
            pytest.approx(released, rel=1e-12) if isinstance(released, float) else released
        ), where


async def test_its_turn_log_gives_the_report_that_it_gave():
    report = await kvhome("report", "--json", RECORDED / "turns.jsonl.gz")
    assert (report.returncode, report.stderr) == (0, "")
    assert_has_all_of(json.loads(report.stdout), json.loads((RECORDED / "report.json").read_text()))
