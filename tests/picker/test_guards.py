"""What holds on the traffic port holds through a gateway."""

import gzip
import json
import logging
import zlib

import grpc
import pytest

from harness.processes import until
from kvhome.app.logs import json_line
from tests.picker.gateway import answer, gateway_for, head
from tests.support.fleet import PATHS, Conversation, idle, state_of, suspicions

CHAT = PATHS["chat"]
CANARY = "canary-7f3a"
TOKEN = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'


@pytest.fixture
async def gateway(fleet):
    await fleet.add_engines(2)
    return await gateway_for(fleet)


async def test_no_route_but_the_inference_ones_gets_an_endpoint(gateway):
    for route in (
        *("POST /reset_prefix_cache", "GET /metrics", "POST /v1/load_lora_adapter", f"GET {CHAT}"),
        *(f"POST {CHAT}/render", f"POST {CHAT}/../../../sleep", f"POST /sleep?{CHAT}"),
        *("GET /v1/responses/..", "GET /v1/responses/a%2f..", "DELETE /v1/responses/a"),
    ):
        method, path = route.split()
        refused = await gateway.ask(path, {"model": "sim", "messages": []}, method=method)
        assert refused.status == (
            405 if route in (f"GET {CHAT}", "DELETE /v1/responses/a") else 404
        ), route


async def test_models_are_listed_by_the_picker_and_embeddings_go_by_load(gateway):
    listed = await gateway.request("/v1/models", method="GET")
    assert [model["id"] for model in listed.json["data"]] == ["sim"]
    assert (await gateway.request("/v1/models/sim", method="GET")).json["id"] == "sim"
    assert (await gateway.request("/v1/models/other", method="GET")).status == 404
    assert (await gateway.ask(CHAT, Conversation(model="other").next_body())).status == 404
    embedded = await gateway.request("/v1/embeddings", {"model": "sim", "input": "a"})
    assert (embedded.status, embedded.reason) == (200, "load")


async def test_tenants_share_no_blocks_and_no_stored_response(fleet, tmp_path):
    await fleet.engine(api_key="engine-key")
    (tenants := tmp_path / "tenants.yaml").write_text("{a: {keys: [key-a]}, b: {keys: [key-b]}}")
    gateway = await gateway_for(fleet, tenants=tenants, engine_key="engine-key")
    a, b = ({"authorization": f"Bearer key-{name}"} for name in "ab")

    body = Conversation(turn_bytes=4000).next_body()
    cached = [(await gateway.request(CHAT, body, key)).cached for key in (a, b, a)]
    assert cached[:2] == [0, 0] and cached[2] > 0
    assert b"cache_salt" in (await gateway.ask("/v1/embeddings", {"input": "a"}, a)).body
    assert (await gateway.ask(CHAT, body)).status == 401

    stored = await gateway.say(Conversation("responses"), a)
    path = f"/v1/responses/{stored.json['id']}"
    own, others = [await gateway.request(path, None, key, "GET") for key in (a, b)]
    assert (own.status, own.reason, others.status) == (200, "pinned", 404)


async def test_control_headers_and_fields_are_not_taken_from_clients(gateway):
    control = ("x-data-parallel-rank", "x-override-priority", "x-prefiller-host-port")
    headers = dict.fromkeys([*control, "x-gateway-destination-endpoint", "x-session-id"], "theirs")
    sent = await gateway.ask(CHAT, Conversation().next_body(), headers | {"x-api-key": "key"})
    assert "theirs" not in sent.headers.values()
    assert sent.headers["authorization"] == "Bearer key"
    for path in (CHAT, "/v1/embeddings"):
        body = Conversation(kv_transfer_params={}).next_body()
        assert (await gateway.ask(path, body)).status == 400


async def test_compressed_bodies_are_read_within_the_limit(gateway):
    data = json.dumps(Conversation(turn_bytes=3_000_000).next_body()).encode()

    async def ask(body, encoding):
        return await gateway.ask(CHAT, body, {"content-encoding": encoding})

    for body, encoding in ((gzip.compress(data), "gzip"), (zlib.compress(data), "deflate")):
        sent = await ask(body, encoding)
        assert sent.body == data and "content-encoding" not in sent.headers
    for body in (data[:999], gzip.compress(data)[:-9], gzip.compress(data) + b"more"):
        assert (await ask(body, "gzip")).status == 400
    assert (await ask(b"{}", "compress")).status == 415
    assert (await ask(gzip.compress(bytes(65 * 2**20), 1), "gzip")).status == 413
    assert gateway.replica.router.scheduler.admission.body_bytes == 0


async def test_a_body_that_never_ends_gets_408(gateway, monkeypatch):
    monkeypatch.setattr("kvhome.request.router.BODY_SECONDS", 0.05)
    stream = gateway.stream()
    await stream.send(request_headers=head({":method": "POST", ":path": CHAT}, False))
    assert answer(await stream.call.read()).status == 408


@pytest.mark.parametrize("how", ["cancel", "close", "out of order"])
async def test_a_stream_that_ends_in_any_phase_leaks_nothing(gateway, how):
    admission, streams = gateway.replica.router.scheduler.admission, []
    for phase in range(4):
        streams.append(stream := gateway.stream())
        if phase == 0:
            await stream.send(request_headers=head({":method": "POST", ":path": CHAT}, False))
            await stream.send(request_body={"body": b"{"})
        if phase >= 1:
            await stream.ask(CHAT, Conversation(stream=True).next_body())
        if phase >= 2:
            await stream.begin_reply(streamed=True)
        if phase >= 3:
            await stream.send(response_body={"body": TOKEN})
            await stream.read_chunk()
    assert len(admission.open) == 4 and not idle(gateway.replica)

    for stream in streams:
        if how == "cancel":
            stream.call.cancel()
        elif how == "close":
            await stream.call.done_writing()
        else:
            await stream.send(request_headers={})
    # Otherwise Envoy would send on a request that has not been checked.
    assert await streams[0].call.code() is not grpc.StatusCode.OK
    await until(lambda: not admission.open)
    assert idle(gateway.replica) and admission.body_bytes == 0


async def test_an_engine_that_never_answers_gets_504(fleet):
    await fleet.engine()
    gateway = await gateway_for(fleet, first_token_seconds=0.01)
    stream = gateway.stream()
    await stream.ask(CHAT, Conversation(turn_bytes=10, stream=True).next_body())
    assert answer(await stream.call.read()).status == 504
    assert idle(gateway.replica)


async def test_a_stream_that_ends_early_gets_an_error_event_and_no_end(gateway):
    stream = gateway.stream()
    await stream.ask(CHAT, Conversation(stream=True).next_body())
    await stream.begin_reply(streamed=True)
    await stream.send(response_body={"body": TOKEN, "end_of_stream": True})
    token, error = await stream.read_chunk(), await stream.read_chunk()
    assert token.body == TOKEN and b'"error"' in error.body
    assert not token.end_of_stream and not error.end_of_stream
    assert answer(await stream.call.read()).status == 502


async def test_only_errors_of_the_node_count_against_it(gateway):
    for status, failures in ((400, 0), (500, 1)):
        stream = gateway.stream()
        await stream.ask(CHAT, Conversation().next_body())
        await stream.reply(b"{}", status)
        assert suspicions(gateway.replica) == failures
    assert not any(branch.copies for branch in state_of(gateway.replica).prefixes.branches.values())


async def test_prompt_text_is_in_no_refusal_status_or_log(gateway, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "kvhome")
    bodies = (b'{"model": "%b' % CANARY.encode(), {"model": "sim", "messages": CANARY})
    refusals = [await gateway.ask(CHAT, body) for body in bodies]
    refusals.append(await gateway.ask(f"/{CANARY}", {}))
    assert [each.status for each in refusals] == [400, 400, 404]
    await gateway.say(Conversation(system=CANARY))
    await until(lambda: "turn" in caplog.messages)

    def bug(*_):
        raise ValueError(CANARY)

    monkeypatch.setattr(gateway.replica.router.scheduler.placer, "decide", bug)
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await gateway.ask(CHAT, Conversation().next_body())
    assert raised.value.code() is grpc.StatusCode.INTERNAL
    logged = [json_line(record).decode() for record in caplog.records]
    assert any("the picker failed" in line for line in logged)
    assert CANARY not in repr([refusals, raised.value, logged])
