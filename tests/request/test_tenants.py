"""One tenant can neither see nor use what another has sent."""

import json

import grpc
import pytest

from harness.processes import until
from kvhome.errors import UserError
from kvhome.prompt.fingerprint import Key
from kvhome.request.tenants import Tenants
from kvhome.v1 import router_pb2 as pb
from kvhome_workers.simulated.pool import SharedPool
from tests.support.fleet import PATHS, Conversation
from tests.support.meddling import Holding

FILE = "red:\n  keys: red-key\n  max_requests: 2\nblue:\n  keys: [blue-key, 007]\n"
RED, BLUE = {"authorization": "Bearer red-key"}, {"x-api-key": "007"}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "tenants.yaml").write_text(FILE)
    return path


@pytest.fixture
async def engine(fleet):
    return await fleet.engine(api_key="engine-key", pool=SharedPool())


@pytest.fixture
async def router(fleet, engine, path):
    return await fleet.router(tenants=path, engine_key="engine-key")


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer engine-key"}, {"x-api-key": ""}])
async def test_without_a_tenants_key_nothing_is_served(fleet, engine, router, headers):
    for method, path in (("POST", PATHS["chat"]), ("POST", "/tokenize"), ("GET", "/v1/models")):
        assert (await fleet.request(method, router.http, path, {}, headers)).status == 401
    with pytest.raises(grpc.aio.AioRpcError, match="UNAUTHENTICATED"):
        await (await fleet.stub(router)).Locate(pb.Request(), metadata=tuple(headers.items()))
    assert not engine.seen


@pytest.mark.parametrize("own_salt", [{}, {"cache_salt": None}, {"cache_salt": "same"}])
@pytest.mark.parametrize("api", PATHS)
async def test_the_same_prompt_and_id_are_cold_for_another_tenant(
    fleet, engine, router, api, own_salt
):
    body, same_id = Conversation(api, turn_bytes=4000).next_body() | own_salt, {"x-session-id": "s"}
    counters, replies, hits = engine.ranks[0].model.counters, [], []
    for tenant in (RED, RED, BLUE):
        before = counters.local_tokens + counters.pool_tokens
        replies.append(await fleet.post(router, PATHS[api], body, tenant | same_id))
        hits.append(counters.local_tokens + counters.pool_tokens - before)
    assert [hit > 0 for hit in hits] == [False, True, False]
    assert replies[0].session == replies[1].session != replies[2].session
    assert replies[2].reason == "new"
    sent = json.loads(engine.seen[0].body)
    assert sent == body | {"cache_salt": sent["cache_salt"]}
    assert not any(
        "red-key" in str(each.headers) or "x-api-key" in each.headers for each in engine.seen
    )


async def test_knowing_anothers_salt_is_no_help(fleet, engine, router):
    body = Conversation(turn_bytes=4000).next_body()
    await fleet.post(router, PATHS["chat"], body, RED)
    stolen = json.loads(engine.seen[0].body)["cache_salt"]
    for twice in ("", ',"cache_salt":null'):
        forged = json.dumps(body | {"cache_salt": stolen})[:-1] + twice + "}"
        assert (await fleet.post(router, PATHS["chat"], forged.encode(), BLUE)).cached == 0


async def test_locate_shows_nothing_of_another_tenant_and_gives_the_salt(fleet, engine, router):
    body, stub = Conversation(turn_bytes=9000).next_body(), await fleet.stub(router)
    await fleet.post(router, PATHS["chat"], body, RED)
    request = pb.Request(json_body=json.dumps(body).encode())
    red, blue = [await stub.Locate(request, metadata=tuple(each.items())) for each in (RED, BLUE)]
    assert (red.reason, blue.reason, blue.cached_tokens) == ("home", "new", 0)
    assert red.cache_salt == json.loads(engine.seen[0].body)["cache_salt"] != blue.cache_salt


async def test_anothers_response_id_does_not_exist(fleet, router):
    id = (await fleet.say(router, Conversation("responses"), RED)).json["id"]
    follow = {"model": "sim", "input": "on", "previous_response_id": id}
    for tenant, status in ((BLUE, 404), (RED, 200)):
        assert (await fleet.post(router, PATHS["responses"], follow, tenant)).status == status
        fetched = await fleet.request("GET", router.http, f"/v1/responses/{id}", headers=tenant)
        assert fetched.status == status


async def test_a_capped_tenant_gets_429_and_others_do_not(fleet, engine, router):
    engine.meddle = Holding(1)
    streams = [await fleet.stream(router, Conversation(), each) for each in (RED, RED, RED, BLUE)]
    assert [stream.status for stream in streams] == [200, 200, 429, 200]
    assert streams[2].headers["retry-after"]
    with pytest.raises(grpc.aio.AioRpcError, match="RESOURCE_EXHAUSTED"):
        await (await fleet.stub(router)).Locate(pb.Request(), metadata=tuple(RED.items()))


async def test_a_gateways_header_names_the_tenant_and_the_clients_key_goes_on(fleet, engine):
    router = await fleet.router(tenant_header="X-Tenant", engine_key="engine-key")
    body, key = Conversation(turn_bytes=4000).next_body(), {"authorization": "Bearer engine-key"}
    replies = [await fleet.post(router, PATHS["chat"], body, key | {"x-tenant": t}) for t in "aab"]
    assert [reply.cached > 0 for reply in replies] == [False, True, False]
    for headers in (key, {"x-tenant": "a"}):
        assert (await fleet.post(router, PATHS["chat"], body, headers)).status == 401


async def test_a_tenants_session_is_carried_under_its_salt(fleet, path):
    await fleet.add_engines(2, pool=SharedPool())
    router, conversation = (
        await fleet.router(tenants=path, pool="lmcache"),
        Conversation(turn_bytes=9000),
    )
    await fleet.say(router, conversation, RED)
    other, home = sorted(fleet.engines.values(), key=lambda engine: len(engine.seen))
    await fleet.admin(router, f"nodes/{home.name}/drain", "PUT")
    await until(lambda: other.ranks[0].model.counters.prefetched_tokens > 2000)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("red: {keys: [s3cret]}\nblue: {keys: [s3cret]}", "a key of another"),
        ("red: {keys: [a]}\nred: {keys: [s3cret]}", ":2: not valid YAML: a key is given twice"),
        ("red: {keys: [s3cret}", ":1: not valid YAML"),
        ("red: {keys: [*s3cret]}", ":1: not valid YAML"),
        ("red: {key: s3cret}", ":1: there is no field 'key'"),
        ("red: {keys: [s3cret], max-requests: 0}", "max-requests"),
    ],
)
def test_a_bad_file_gets_its_cause_and_never_its_keys(path, text, cause):
    path.write_text(text)
    with pytest.raises(UserError, match=cause) as raised:
        Tenants(Key(), path, None, None)
    assert "s3cret" not in str(raised.value)
