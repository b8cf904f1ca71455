import pytest

from kvhome_loadtest.cli import report_options
from kvhome_loadtest.report.cost import Prices
from kvhome_loadtest.report.figures import Percentiles, TokenGaps
from kvhome_loadtest.report.page import page
from kvhome_loadtest.report.result import Result
from kvhome_loadtest.report.rows import percent, sections
from kvhome_loadtest.report.summary import summarize
from kvhome_loadtest.report.terminal import print_sections


def result(prompt_tokens=100, cached_tokens=0, name="a", **more):
    counts = {"prompt_tokens": prompt_tokens, "cached_tokens": cached_tokens}
    return Result(session=name, conversation=name, **{"first_token_seconds": 0.1} | counts | more)


def test_hit_rate_is_a_sum_over_a_sum_and_leaves_out_failures():
    report = summarize([result(100, 0), result(900, 900), result(5000, None, error="HTTP 503")])
    assert (report.requests, report.errors, report.hit_rate) == (3, 1, 0.9)


def test_without_any_count_of_cached_tokens_hit_rate_and_cost_are_unknown():
    report = summarize([result(cached_tokens=None)], prices=Prices(1, 1, 1))
    assert report.hit_rate is report.cached_tokens is report.measured.cost is None
    assert sections(report)[0].rows[0][1].startswith("unknown")


def test_silence_is_zero_only_from_a_node_that_has_reported_a_count():
    results = [result(100, 80, node="x"), result(100, None, node="x"), result(100, None, node="y")]
    report = summarize(results)
    assert report.hit_rate == 0.4
    assert report.notes[0].startswith("1 of 3 replies")


def test_home_is_the_node_of_the_conversations_last_served_turn():
    nodes_and_tokens = [("x", 50), ("x", 100), ("y", 200), ("y", 700)]
    results = [result(tokens, node=node) for node, tokens in nodes_and_tokens]
    results.insert(1, result(node="z", error="cut"))
    run = summarize([*results, result(name="b", node="y")], nodes=4).measured
    assert (run.home_turn_share, run.home_token_share, run.load_skew) == (2 / 3, 0.8, 3 / (5 / 4))


def test_warmup_and_control_count_in_the_totals_and_not_in_the_measured_run():
    results = [
        result(100, 0, sent_seconds=0, node="x", first=True),
        result(100, 90, sent_seconds=10, node="x"),
        result(100, 0, sent_seconds=10, control=True, first_token_seconds=0.4),
    ]
    report = summarize(results, warmup_seconds=5, prices=Prices(1, 0, 0))
    assert (report.requests, report.hit_rate) == (3, 0.3)
    run = report.measured
    assert (run.requests, run.hit_rate, run.home_turn_share, run.cold.requests) == (1, 0.9, 1, 0)
    assert (report.saving.first_token_p50, report.saving.cost) == pytest.approx((0.75, 0.9))


def test_what_a_failed_session_spent_is_charged_to_the_completed_ones():
    results = [
        result(1_000_000, 500_000, "done", last=True, output_tokens=100_000),
        result(name="broken", error="cut"),
        result(1_000_000, 0, "broken", last=True),
    ]
    cost = summarize(results, prices=Prices(input=2, cached=0.2, output=10)).measured.cost
    assert (cost.effective_input_price, cost.per_completed_session) == pytest.approx((1.55, 4.1))


def test_a_gap_sweep_brackets_the_first_loss():
    cached = {1: 90, 60: 90, 300: 0, 600: 90}
    results = [result(100, c, pause_seconds=gap, ideal_tokens=90) for gap, c in cached.items()]
    gaps = summarize(results, gap_sweep=True).gaps
    assert (gaps.survived_seconds, gaps.lost_seconds) == (60, 300)


def test_token_gaps_are_ranked_over_all_tokens_after_the_warmup():
    results = [
        result(sent_seconds=0, token_gaps=[(60, 1)]),
        result(sent_seconds=9, token_gaps=[(0.01, 90), (0.2, 3)]),
        result(sent_seconds=9, token_gaps=[(0.05, 5), (0.2, 1), (3, 1)]),
    ]
    report = summarize(results, warmup_seconds=5)
    assert report.measured.token_gap_seconds == TokenGaps(0.01, 0.05, 0.2, 3)
    assert "longest stall 3.00 s" in page(report, "a run")
    assert summarize([result()]).measured.token_gap_seconds is None


def test_one_last_long_reply_does_not_decide_the_throughput_of_a_run_of_set_length():
    results = [result(sent_seconds=2), result(error="cut", sent_seconds=3)]
    results.append(result(sent_seconds=4, total_seconds=98))
    assert summarize(results).measured.served_per_second == 2 / 100
    assert summarize(results, warmup_seconds=1, stopped_seconds=5).measured.served_per_second == 0.5


def test_percentiles_are_by_nearest_rank():
    assert Percentiles.of(range(100, 0, -1)) == Percentiles(50, 95, 99)


@pytest.mark.parametrize(("late_seconds", "warned"), [(0.002, False), (0.3, True)])
def test_a_tester_that_sends_late_says_so(late_seconds, warned):
    assert ("bottleneck" in str(summarize([result(late_seconds=late_seconds)]).notes)) == warned


def test_an_endpoints_words_stay_text_on_the_page_and_in_the_terminal(capsys):
    words = "<script>[/b]:x:"
    report = summarize([result(node=words), result(error=words)])
    html = page(report, words)
    assert "<script" not in html
    assert "&lt;script&gt;" in html
    print_sections(sections(report))
    assert words in capsys.readouterr().out


def test_a_run_with_no_results_still_has_a_page():
    assert "0, of which 0 failed" in page(summarize([]), "nothing")


def test_a_part_never_shows_as_all():
    shares = (0.5, 0.999_96, 1)
    assert list(map(percent, shares)) == ["50.00%", "99.996%", "100.00%"]


def test_a_closed_pipe_does_not_lose_the_page(tmp_path, monkeypatch):
    def closed(_):
        raise BrokenPipeError

    monkeypatch.setattr(report_options, "print_json", closed)
    options = report_options.ReportOptions(json=True, html=tmp_path / "page")
    with pytest.raises(BrokenPipeError):
        options.publish(summarize([result()]), "a run")
    assert "<svg" in (tmp_path / "page").read_text()
