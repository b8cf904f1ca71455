from datetime import UTC, datetime

import pytest

from kvhome_loadtest.report import comparison_rows
from kvhome_loadtest.report.comparison import Comparison, Entrant
from kvhome_loadtest.report.summary import summarize
from tests.loadtest.test_report import result


def entrant(seconds=1.0, cached_tokens=50, *, served=10, failed=0, whole=True):
    times = {"first_token_seconds": seconds, "total_seconds": 9, "token_gaps": [(seconds, 1)]}
    results = [result(100, cached_tokens, **times)] * served + [result(error="HTTP 429")] * failed
    return Entrant(summarize(results), [], whole)


def compared(**entrants):
    return Comparison("agent", datetime(2030, 1, 2, 3, 4, tzinfo=UTC), 7, {}, entrants)


def table(comparison, title):
    (found,) = [each for each in comparison_rows.sections(comparison) if each.title == title]
    return {name: cells if cells[1:] else cells[0] for name, *cells in found.rows}


def test_the_winner_is_named_with_its_margin_over_the_next_best():
    comparison = compared(slow=entrant(4, 90), fast=entrant(1.5, 20), middle=entrant(2, 60))
    winners = table(comparison, "Winners")
    assert winners["First token p95"] == "fast, by 500 ms (25.0%) over middle"
    assert winners["Hit rate"] == "slow, by 30.00 points over middle"
    assert table(comparison, "Settings") == {"Date": "2030-01-02 03:04 UTC", "Seed": "7"}


@pytest.mark.parametrize(("one", "other"), [(1, 1), (0.0124, 0.0126), (2.001, 2.004)])
def test_figures_too_close_to_tell_apart_are_tied(one, other):
    pair = {"a": entrant(one), "b": entrant(other)}
    assert table(compared(**pair), "Winners")["First token p50"] == "A tie"
    outcome = table(compared(**pair, c=entrant(9)), "Winners")["First token p50"]
    assert outcome.startswith("A tie of a and b, by")


@pytest.mark.parametrize(
    "cheat", [entrant(0.1, 99, served=50, failed=1), entrant(served=0, failed=10)]
)
def test_one_that_fails_more_requests_wins_nothing(cheat):
    comparison = compared(cheat=cheat, honest=entrant())
    assert {name for v in comparison.verdicts().values() for name in v.winners} == {"honest"}
    assert any("Commonest: HTTP 429" in note for note in comparison_rows.notes(comparison))


def test_a_rare_failure_forfeits_only_what_one_request_can_decide():
    comparison = compared(a=entrant(0.1, served=2000, failed=1), b=entrant())
    winners = {key: verdict.winners for key, verdict in comparison.verdicts().items()}
    assert (winners["first_token_p95"], winners["longest_stall"]) == (["a"], ["b"])
    assert table(comparison, "Side by side")["Longest stall"] == ["(100 ms)", "1.00 s"]


def test_nobody_wins_against_an_unknown_figure_or_an_unfinished_run():
    assert not compared(a=entrant(), b=entrant(cached_tokens=None)).verdicts()["hit_rate"].winners
    for pair in ((entrant(), entrant(0.1, whole=False)), [entrant(served=0, failed=3)] * 2):
        assert not any(v.winners for v in compared(a=pair[0], b=pair[1]).verdicts().values())
