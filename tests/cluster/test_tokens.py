"""etcd's tokens expire, and that is no outage."""

import asyncio
import logging

import pytest
import trustme

from harness.etcd import Member
from harness.processes import until
from kvhome.cluster.etcd import Etcd
from tests.support.fleet import Conversation
from tests.support.mirrors import mirrors_equal_etcd

pytestmark = pytest.mark.own_login


@pytest.mark.parametrize("kind", ["simple", "jwt"])
async def test_an_expired_token_is_renewed_without_an_outage(
    fleet, kind, tmp_path, caplog, monkeypatch
):
    trustme.CA().private_key_pem.write_to_path(key := tmp_path / "key.pem")
    flag = {
        "simple": "--auth-token-ttl=2",
        "jwt": f"--auth-token=jwt,priv-key={key},sign-method=ES256,ttl=2s",
    }[kind]
    watches, changes = [], Etcd.changes
    monkeypatch.setattr(Etcd, "changes", lambda *call: watches.append(call) or changes(*call))
    # From 3.5.28 each heartbeat would keep a simple token alive.
    monkeypatch.setattr("kvhome.cluster.sync.HEARTBEAT_SECONDS", 4)
    await fleet.add_engines(2)
    async with Member(flag) as etcd:
        await etcd.require_login()
        routers = [await fleet.router(etcd=etcd.endpoint, **etcd.login) for _ in range(2)]
        await until(lambda: len(watches) == 2)
        conversation, reasons = Conversation(), []
        for router in routers:
            await asyncio.sleep(3.5)  # in which the tokens expire
            reasons.append((await fleet.say(router, conversation)).reason)
            await mirrors_equal_etcd(etcd, *routers)

        assert reasons == ["new", "home"]
        assert len(watches) == 2  # so neither has connected again
        assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
