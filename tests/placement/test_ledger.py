"""The load ledger conserves what it is given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvhome.placement.ledger import OBSERVED_SECONDS, Ledger, Work

SECONDS = st.floats(0, 30)
STEPS = st.tuples(
    st.sampled_from(["open", "open", "queue", "prefilled", "close"]),
    SECONDS,
    st.builds(Work, SECONDS, st.booleans(), st.just(0.0) | SECONDS),
    st.integers(0, 100),
)


@given(st.lists(STEPS, max_size=40))
def test_in_any_order_of_events_load_stays_within_what_is_open_and_ends_at_zero(steps):
    ledger, now, works, own, unfinished = Ledger(), 0.0, [], set(), set()
    for action, pause, work, pick in steps:
        now += pause / 10
        if action in ("open", "queue"):
            works.append(work)
            unfinished.add(work)
            own |= {work} if action == "open" else set()
        elif works:
            work = works[pick % len(works)]  # perhaps one that has ended already
            unfinished.discard(work)
            own -= {work} if action == "close" else set()
        getattr(ledger, action)(work, now)

        assert ledger.in_flight == len(own)
        most_seconds = sum(each.prefill_seconds for each in unfinished)
        assert 0 <= ledger.backlog_seconds(now) <= most_seconds + 1e-6
        assert ledger.prefills <= len(unfinished)
        if not any(each.load_seconds for each in unfinished):
            assert ledger.link_seconds(now) == 0

    for work in works:
        ledger.close(work, now)
    left = (
        ledger.requests,
        ledger.prefills,
        ledger.backlog_seconds(now),
        ledger.link_seconds(now),
    )
    assert left == (0, 0, 0, 0)


def test_a_queue_drains_with_time_and_restarts_from_each_first_token():
    ledger, first = Ledger(), Work(10, streamed=True)
    ledger.open(first, 0)
    ledger.open(Work(5, streamed=True), 1)
    assert ledger.backlog_seconds(4) == 11
    ledger.prefilled(first, 6)
    assert ledger.backlog_seconds(7) == 4


@pytest.mark.parametrize(("streamed", "busy"), [(True, True), (False, False)])
def test_only_a_stream_can_show_that_its_prefill_is_overdue(streamed, busy):
    ledger = Ledger()
    ledger.open(Work(1, streamed), 0)
    assert ledger.backlog_seconds(20) == 0
    assert bool(ledger.prefills) == busy


def test_loads_take_turns_on_the_link():
    ledger = Ledger()
    for _ in range(3):
        ledger.open(Work(0.1, True, load_seconds=2), 0)
    assert ledger.link_seconds(1) == 5


def test_traffic_that_bypasses_the_routers_counts_once_seen_twice_and_until_it_is_stale():
    ledger = Ledger()
    ledger.open(work := Work(5, streamed=True), 0)
    ledger.prefilled(work, 5)
    ledger.observe(running=3, waiting=8, now=10)
    assert (ledger.requests, ledger.backlog_seconds(10)) == (1, 0)
    ledger.observe(running=3, waiting=8, now=15)
    assert ledger.requests == 11
    assert ledger.backlog_seconds(15) > 0
    assert (ledger.backlog_seconds(16 + OBSERVED_SECONDS), ledger.requests) == (0, 1)


def test_the_engines_count_of_our_own_requests_is_not_added_to_them():
    ledger = Ledger()
    ledger.elsewhere = 2
    for _ in range(3):
        ledger.open(Work(1, streamed=True), 0)
    for now in (0.1, 0.2):
        ledger.observe(running=3, waiting=2, now=now)
    assert ledger.requests == 5
