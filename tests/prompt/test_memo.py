"""A memo changes how much is parsed, and never the fingerprint."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvhome.prompt import fingerprint as module
from kvhome.prompt.api import Api
from kvhome.prompt.body import BODIES, decode
from kvhome.prompt.fingerprint import Key, fingerprint
from kvhome.prompt.memo import Memo
from tests.support.fleet import Conversation

LOGS = sorted((Path(__file__).parents[1] / "recorded" / "clients").glob("*.jsonl.gz"))


def parsed(body, api=Api.CHAT):
    return decode(json.dumps(body).encode(), BODIES[api])


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.name.split(".")[0])
def test_recorded_requests_get_the_same_fingerprints(log):
    memo = Memo()
    with gzip.open(log) as lines:
        for request in map(json.loads, lines):
            body = parsed(request["body"], Api(request["path"].partition("?")[0]))
            assert fingerprint(body, Key(), memo) == fingerprint(body, Key())


MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant"]), "content": st.sampled_from("ab")}
)
SETTINGS = st.sampled_from(
    [
        {},
        {"model": "n"},
        {"cache_salt": "s"},
        {"reasoning_effort": "low"},
        {"tools": [{"name": "t"}]},
    ]
)


@given(
    st.lists(st.tuples(st.integers(0, 4), st.lists(MESSAGES, max_size=6), SETTINGS, st.booleans()))
)
def test_any_run_of_appends_rewinds_settings_and_tenants_gets_the_same_fingerprints(steps):
    memo, messages = Memo(), []
    for dropped, added, settings, other_tenant in steps:
        messages = messages[: max(0, len(messages) - dropped)] + added
        body, key = (
            parsed({"model": "m", "messages": messages} | settings),
            Key(b"k" * other_tenant),
        )
        assert fingerprint(body, key, memo) == fingerprint(body, key)


def test_a_long_conversation_has_only_its_last_messages_parsed(monkeypatch):
    conversation, memo, read, original = Conversation(), Memo(), [], module.read_messages
    monkeypatch.setattr(module, "read_messages", lambda *a: (read.extend(a[0]), original(*a))[1])
    for _ in range(100):
        read.clear()
        fingerprint(parsed(conversation.next_body()), Key(), memo)
    assert len(read) == 2 + module.UNSETTLED
