"""Browsers' preflights, zstd bodies, and a certificate that is renewed."""

import json
import ssl

import aiohttp
import grpc
import pytest
import trustme

from harness.processes import until
from kvhome.edge.body import zstd
from kvhome.edge.cors import Cors
from kvhome.errors import UserError
from kvhome.v1 import router_pb2 as pb
from kvhome.v1.router_pb2_grpc import RouterStub
from tests.support.fleet import GRPC_OPTIONS, PATHS, Conversation

SITE = {"origin": "https://chat.example"}
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}


async def test_only_a_named_site_may_read_replies_and_a_preflight_needs_no_key(fleet, tmp_path):
    async def allows_all(request, handler):
        (response := await handler(request)).headers["access-control-allow-origin"] = "*"
        return response

    (await fleet.engine()).meddle = allows_all
    (path := tmp_path / "tenants.yaml").write_text("a: {keys: k}")
    router = await fleet.router(tenants=path, allow_origin=("HTTPS://Chat.example:443/",))
    for site, allowed in ((SITE, SITE["origin"]), ({"origin": "https://other.example"}, None)):
        replies = [
            await fleet.request("OPTIONS", router.http, PATHS["chat"], None, site | PREFLIGHT),
            await fleet.request("GET", router.http, "/v1/models", None, site),
            await fleet.say(router, Conversation(), site | {"x-api-key": "k"}),
        ]
        assert [reply.status for reply in replies] == [204 if allowed else 403, 401, 200]
        assert {r.headers.get("access-control-allow-origin") for r in replies} == {allowed}
        assert replies[0].headers.get("access-control-allow-headers") == (allowed and "x-api-key")


@pytest.mark.parametrize("origin", ["chat.example", "https://a.example/app", "https://*.example"])
def test_what_is_not_an_origin_is_refused(origin):
    with pytest.raises(UserError, match="--allow-origin"):
        Cors([origin])


async def test_zstd_has_the_limits_of_gzip(fleet):
    engine, router = await fleet.engine(), await fleet.router(body_memory_mb=4)
    body = json.dumps(Conversation(turn_bytes=300_000).next_body()).encode()
    whole, wide = zstd.compress(body), zstd.ZstdCompressor(options={101: 27})
    for data, status in (
        (zstd.compress(b" " * 2**23), 413),
        (whole[:-3], 400),
        (whole + b"more", 400),
        (body, 400),
        (wide.compress(body) + wide.flush(), 400),  # a window of 128 MiB
        (whole, 200),
    ):
        reply = await fleet.post(router, PATHS["chat"], data, {"content-encoding": "zstd"})
        assert reply.status == status
    assert [seen.body for seen in engine.seen] == [body]


async def test_a_renewed_certificate_is_taken_up_but_half_of_one_is_not(fleet, tmp_path, caplog):
    chain, key, old, new = tmp_path / "crt", tmp_path / "key", trustme.CA(), trustme.CA()

    async def trusted(authority):
        context = ssl.create_default_context()
        authority.configure_trust(context)
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        try:
            for address in (router.http, router.admin):
                async with aiohttp.request("GET", f"https://{address}/", ssl=context):
                    pass
            async with grpc.aio.secure_channel(str(router.grpc), credentials, GRPC_OPTIONS) as to:
                return bool(await RouterStub(to).Locate(pb.Request(token_ids=[1])))
        except (aiohttp.ClientConnectorCertificateError, grpc.aio.AioRpcError):
            return False

    first, second = old.issue_cert("127.0.0.1"), new.issue_cert("127.0.0.1")
    first.cert_chain_pems[0].write_to_path(chain)
    first.private_key_pem.write_to_path(key)
    await fleet.engine()
    router = await fleet.router(tls_cert=chain, tls_key=key)
    second.cert_chain_pems[0].write_to_path(chain)
    await until(lambda: "the old certificate stays" in caplog.text)
    assert await trusted(old)
    second.private_key_pem.write_to_path(key)
    await until(lambda: trusted(new))
    assert not await trusted(old)
