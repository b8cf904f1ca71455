"""A pytest plugin: every etcd requires a login, and kvhome uses the one that the docs advise.

`make test-etcd` loads it. It leaves alone the tests that are marked `own_login`.
"""

from dataclasses import replace

import pytest

from harness.etcd import LIMITED_USER, Member
from kvhome.cluster.etcd import Etcd


@pytest.fixture(autouse=True)
def limited_user(request, monkeypatch):
    if request.node.get_closest_marker("own_login"):
        return
    start, connect = Member.start, Etcd.connect
    user, password = LIMITED_USER["etcd_user"], LIMITED_USER["etcd_password"]

    async def start_and_require_login(member):
        await start(member)
        if member is member.peers[0] and not member.login:
            await member.require_login()
            for peer in member.peers:
                peer.login = member.login

    def connect_as_user(endpoint, access):
        return connect(endpoint, replace(access, user=user, password=password))

    monkeypatch.setattr(Member, "start", start_and_require_login)
    monkeypatch.setattr(Etcd, "connect", connect_as_user)
    for name, value in LIMITED_USER.items():  # for routers and agents that are processes
        monkeypatch.setenv(f"KVHOME_{name.upper()}", value)
