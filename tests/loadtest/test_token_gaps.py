import json
from types import SimpleNamespace

from kvhome_loadtest.live import reply
from tests.loadtest.test_command import engine, report_of


def gaps_of(monkeypatch, events_by_second):
    clock = SimpleNamespace()
    monkeypatch.setattr(reply, "time", clock)
    read = reply.Reply()
    for second, event in events_by_second.items():
        clock.perf_counter = lambda second=second: second
        read.feed(b": keep-alive\n\ndata: %b\n\n" % json.dumps(event).encode())
    return read.token_gaps


def test_only_events_with_output_end_a_gap(monkeypatch):
    def delta(**fields):
        return {"choices": [{"delta": fields}]}

    events = {
        1: delta(role="assistant", content=""),
        5: delta(reasoning="hm"),
        6: delta(content="a"),
        7: delta(content=""),
        9: delta(tool_calls=[{"index": 0}]),
        10: {"type": "content_block_delta", "delta": {"text": "b"}},
        30: {"usage": {"completion_tokens": 4}},
    }
    assert gaps_of(monkeypatch, events) == {1: 2, 3: 1}


def test_a_reply_that_comes_whole_has_no_gaps(monkeypatch):
    assert not gaps_of(monkeypatch, {1: {"content": [{"text": "a"}, {"text": "b"}]}})


async def test_a_live_run_reports_the_gaps_of_its_streams():
    async with engine(speed=100) as only:
        report, _ = await report_of("--url", only.url)
    assert list(report["measured"]["token_gap_seconds"]) == ["p50", "p95", "p99", "longest"]
