"""The benchmarks' instruments, at a size that shows only that they measure the right thing."""

import json

import pytest

from benchmarks import crowd
from benchmarks.costs import BRIEF, play_one_turn
from benchmarks.mock.client import connect
from benchmarks.mock.conversation import Conversation, short_body
from benchmarks.mock.engine import mock_engines
from benchmarks.page import publish
from benchmarks.routers import Kvhome
from harness.etcd import Member
from kvhome.cluster.etcd import Access, Etcd


def test_publishing_replaces_one_section_and_leaves_the_rest(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Top\n<!-- a -->\nold\n<!-- /a -->\n<!-- b -->\nkept\n<!-- /b -->\n")
    publish("a", "new\n", page)
    with pytest.raises(LookupError, match="no section"):
        publish("c", "lost", page)
    assert page.read_text() == "Top\n<!-- a -->\nnew\n<!-- /a -->\n<!-- b -->\nkept\n<!-- /b -->\n"


def test_a_conversation_has_its_size_grows_and_shares_no_message_with_another():
    conversation = Conversation(400_000)
    body = conversation.next_body()
    bodies = body, conversation.next_body(), Conversation(400_000).next_body()
    first, second, other = (json.loads(each)["messages"] for each in bodies)
    assert len(body) == pytest.approx(400_000, rel=0.02)
    assert second[:-2] == first
    assert not {each["content"] for each in first} & {each["content"] for each in other}


async def test_a_reply_with_events_missing_is_an_error():
    async with mock_engines(1, BRIEF) as [url], connect(url) as connection:
        with pytest.raises(ConnectionError, match="not whole"):
            await connection.turn(short_body(), BRIEF.events + 1)


async def test_copied_sessions_load_as_strangers_and_the_originals_still_go_home():
    conversations = [Conversation(100_000) for _ in range(6)]
    async with (
        Member() as member,
        mock_engines(3, BRIEF) as urls,
        Kvhome(urls, f"--etcd={member.endpoint}") as router,
        Etcd.connect(member.endpoint, Access([])) as etcd,
    ):
        assert not any(await play_one_turn(router.url, conversations))
        await router.reaches("kvhome_etcd_backlog", lambda records: not records)
        await crowd.multiply(etcd, await crowd.session_records(etcd), copies=4)
        await router.restart()
        assert await router.metric("kvhome_branches") == 30
        assert all(await play_one_turn(router.url, conversations))
