import json

import pytest

from kvhome.prompt.body import ChatBody
from kvhome.prompt.client_id import SESSION_HEADERS, ClientId, client_id, session_hash
from kvhome.prompt.fingerprint import Key

KEY = Key().within("a secret")


def read(headers, own=(), key=KEY, **fields):
    return client_id(headers, ChatBody(model="m", messages=[], **fields), key, own)


def hashed(id):
    return session_hash(id, KEY)


@pytest.mark.parametrize("index", range(len(SESSION_HEADERS)), ids=SESSION_HEADERS)
def test_each_header_wins_over_later_ones_and_over_the_body(index):
    headers = {name: name for name in SESSION_HEADERS[index:]}
    assert read(headers, prompt_cache_key="app") == ClientId(hashed(SESSION_HEADERS[index]))


def test_the_operators_header_comes_first():
    assert read({"thread-id": "a", "x-ours": "b"}, ["x-ours"]).hash == hashed("b")


def test_an_empty_header_and_a_user_id_are_no_session_ids():
    assert read({"x-session-id": "", "x-deepseek-harness-user-id": "u"}) == ClientId()
    assert (
        read({}, metadata={"user_id": "someone"}) == read({}, metadata={"user_id": 7}) == ClientId()
    )


def test_a_codex_sub_agent_is_its_own_session_under_its_parent():
    headers = {"session-id": "root", "thread-id": "child", "x-codex-parent-thread-id": "root"}
    assert read(headers, prompt_cache_key="root") == ClientId(hashed("child"), hashed("root"))


def test_claude_code_agents_form_a_tree():
    root = {"x-claude-code-session-id": "s"}
    child = read(root | {"x-claude-code-agent-id": "a"})
    nested = read(root | {"x-claude-code-agent-id": "b", "x-claude-code-parent-agent-id": "a"})
    assert (child.parent, nested.parent) == (read(root).hash, child.hash)
    assert len({read(root).hash, child.hash, nested.hash}) == 3


@pytest.mark.parametrize(
    "user", [json.dumps({"device_id": "d", "session_id": "1-a"}), "user_d_account__session_1-a"]
)
def test_a_session_inside_the_user_id_is_found(user):
    assert read({}, metadata={"user_id": user}) == ClientId(hashed("1-a"))


def test_a_prompt_cache_key_may_be_shared():
    assert read({}, prompt_cache_key="app") == ClientId(hashed("app"), may_be_shared=True)


def test_one_id_under_two_keys_is_two_sessions_even_if_it_is_not_utf8():
    headers = {"x-session-id": b"\xff".decode(errors="surrogateescape")}
    assert read(headers).hash != read(headers, key=KEY.within("tenant")).hash
