"""Sums by period, the charts' series and the fleet's events, with the time handed in."""

import math

import pytest

from kvhome.insight import accounts, events, series
from kvhome.insight.accounts import account_of
from kvhome.insight.history import History
from kvhome.insight.periods import DAY, HOUR, MINUTE, Periods
from kvhome.insight.selection import Selection
from kvhome.placement.node import Node
from kvhome.placement.state import FleetState
from kvhome.v1.state_pb2 import Replica
from tests.insight.made_up import made_up
from tests.support.fleet import take_down


def turns_in(periods, since, until):
    return sum(each.totals().whole().all.turns for each in periods.between(since, until))


def play(periods, times):
    for now in times:
        periods.advance(now)
        periods.open.count(turn := made_up(started_at=now), account_of(turn))


def test_periods_grow_coarser_and_spans_that_meet_count_each_turn_once():
    periods, times = Periods(0), range(0, 4 * DAY, 5 * MINUTE)
    play(periods, times)
    assert turns_in(periods, times[-1] - 15 * MINUTE, math.inf) == 4
    assert turns_in(periods, DAY, 2 * DAY) == 288
    assert turns_in(periods, 3 * DAY, 3 * DAY + HOUR) == 12
    for middle in (1, DAY + 7, 3 * DAY + 2000, times[-1] - 90):
        assert turns_in(periods, 0, middle) + turns_in(periods, middle, math.inf) == len(times)


def test_periods_are_bounded_and_their_sum_forgets_nothing():
    periods, times = Periods(0), range(0, 100 * DAY, 2 * HOUR)
    play(periods, times)
    assert len(periods.between(0, math.inf)) < 100
    assert turns_in(periods, 0, math.inf) == sum(now >= periods.kept_since for now in times)
    assert periods.closed.whole().all.turns == len(times) - 1


def test_a_sessions_figures_are_of_the_window_alone():
    history = History()
    for at in (10, 20, 30):
        history.add(made_up(started_at=at))
    for since, turns in ((5, [3]), (20, [2]), (31, [])):
        assert [each.all.turns for each in history.selected(Selection(since)) if each] == turns


def test_a_flood_of_names_is_bounded_and_costs_no_tenant_its_own_bill(monkeypatch):
    monkeypatch.setattr(accounts, "MAX_ACCOUNTS", 20)
    bounded = accounts.BoundedAccounts()
    flood = {bounded.of(made_up(tenant="a", client=f"c{n}", model=f"m{n}")) for n in range(999)}
    assert len(flood) == 21
    assert bounded.of(made_up(tenant="b"))[0] == "b"


def test_replicas_add_their_turns_and_queues_but_not_their_views_of_the_caches():
    replicas = series.Series(0), series.Series(0)
    for now in range(0, 2 * DAY, 100):
        for each, read in zip(replicas, (900, 100), strict=True):
            each.advance(now)
            each.open.count(made_up(cache_read_tokens=read, reread_tokens=900 - read))
            each.open.waiting, each.open.working_set_tokens = 2, read
    points = series.merge((each.steps("24h") for each in replicas), "24h", now)
    assert len(points) == 96
    assert len(replicas[0].steps("15m")) == 91
    last = points[-1]
    assert (last.requests, last.waiting, last.working_set_tokens) == (18, 4, 900)
    assert (last.hit_rate, last.ideal_hit_rate) == pytest.approx((0.5, 0.9))


def test_events_are_found_and_one_that_two_replicas_saw_is_listed_once():
    state = FleetState("a", [node := Node("n")])
    state.store.replicas["b"] = Replica(id="b")
    watchers = events.Events(state, 0), events.Events(state, 0)
    steps = [
        lambda: None,
        lambda: state.change_node(node, 1, drain=1),
        lambda: take_down(node),
        lambda: state.change_node(node, 1, drain=0, epoch=1),
        lambda: state.change_node(node, 1, drain=2),
        lambda: state.store.replicas.pop("b"),
    ]
    for now, step in enumerate(steps):
        step()
        for late, watcher in enumerate(watchers):
            watcher.look(now + late / 2)
    assert [each.text for each in events.merge(each.recent for each in watchers)] == [
        *("Replica a started", "A drain of n began", "n is down: cannot connect"),
        *("The engine on n restarted", "A drain of n ended", "A drain of n began"),
        "Replica b stopped",
    ]
    assert watchers[0].departures == {"b": 5}
