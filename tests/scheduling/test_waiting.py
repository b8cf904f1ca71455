"""The queue for room in the caches, with the test playing the engines and keeping the time."""

import math
from unittest.mock import Mock

import pytest

from kvhome.errors import Full
from kvhome.fleet.health import Fault
from kvhome.fleet.load_publisher import LoadPublisher
from kvhome.fleet.node import Node
from kvhome.fleet.usage import Usage
from kvhome.prompt.fingerprint import Key
from kvhome.prompt.parsed import ParsedRequest
from kvhome.scheduling.admission import Limits
from kvhome.scheduling.request import Request
from kvhome.scheduling.scheduler import Scheduler
from kvhome.scheduling.tenant import Tenant
from kvhome.scheduling.waiting.precedence import HEARING_SECONDS
from kvhome.v1.state_pb2 import Eviction
from tests.support.placement_rig import Chat, Rig, join

NOBODY = Tenant("", Key())
SESSIONS, CACHE_TOKENS = 8, 520_000


class Queued(Rig):
    """One node. Its engine gives no counts of cached tokens, so its stated size is believed."""

    def __init__(self, replica="one", wait_seconds=120, **limits):
        super().__init__("a", replica=replica)
        self.nodes["a"].cache.capacity.stated_tokens = CACHE_TOKENS
        self.scheduler = Scheduler(
            self.placer, Limits(wait_seconds=wait_seconds, **limits), lambda when: None
        )
        self.chats, self.served, self.refused, self._tokens = [], [], {}, {}

    def ask(self, chat, tenant=NOBODY, body_bytes=0, **fields):
        request = Request(tenant, {}, self.now, model="sim", **fields)
        request.parsed = ParsedRequest(chat.fingerprint, chat.client, True, False, 1)
        self._tokens[request] = chat.prompt.tokens
        self.scheduler.admission.enter(request, self.now)
        try:
            self.scheduler.admission.hold(request, body_bytes, self.now)
            if attempt := self.scheduler.place(request, self.now):
                self.serve(attempt)
        except Full as refusal:
            self.refuse(request, refusal)
        return request

    def serve(self, attempt):
        self.now += attempt.decision.chosen.first_token_seconds
        self.scheduler.record_output(attempt, True, self.now)
        attempt.count(Usage(self._tokens.pop(attempt.request), None, 1))
        attempt.complete()
        self.scheduler.close(attempt.request, self.now)
        self.served.append(attempt.request)

    def refuse(self, request, refusal):
        self.scheduler.close(request, self.now)
        self.refused[request] = refusal

    def wait(self, seconds):
        """Meanwhile each of `chats` takes a turn every few seconds."""
        end = self.now + seconds
        while self.now < end:
            self.now += 3
            for chat in self.chats:
                assert self.ask(chat.grow(20)) in self.served
            self.review()

    def review(self):
        self.scheduler.sweep(self.now)
        for request, result in self.scheduler.step(self.now):
            self.refuse(request, result) if isinstance(result, Full) else self.serve(result)

    def fill(self, sessions=SESSIONS, system_tokens=0):
        for _ in range(sessions):
            self.ask(chat := Chat(system_tokens=system_tokens))
            self.chats.append(chat)
        self.wait(60)
        return self

    def order_of(self, requests):
        return [each for each in self.served if each in requests]


@pytest.fixture
def full():
    return Queued().fill()


@pytest.fixture
def unforced(monkeypatch):
    monkeypatch.setattr("kvhome.scheduling.waiting.gate.LONGEST_WAITER_SHARE", 1e-9)


def test_a_cold_turn_waits_while_warm_ones_go_until_idle_sessions_give_up_their_room(full):
    cold = full.ask(Chat(100_000))
    full.wait(30)
    assert cold not in full.served
    del full.chats[:2]
    full.wait(30)
    assert cold in full.served
    assert cold.wait_reason == "room" and 30 < cold.wait_seconds < 60


def test_a_cold_turn_that_has_room_goes_at_once():
    rig = Queued().fill(sessions=3)
    assert rig.ask(Chat(100_000)) in rig.served


def test_idle_sessions_are_the_working_set_of_a_cache_of_unknown_size():
    rig = Queued()
    rig.nodes["a"].cache.capacity.stated_tokens = None
    rig.ask(Chat(100_000))
    rig.now += 60
    rig.scheduler.sweep(rig.now)
    tokens = rig.nodes["a"].cache.working_set.tokens
    assert tokens == pytest.approx(100_000, rel=0.05)


@pytest.mark.parametrize("shared", [True, False])
def test_a_beginning_that_sessions_share_takes_its_room_once(shared):
    rig = Queued().fill(sessions=5, system_tokens=100_000)
    assert rig.nodes["a"].cache.working_set.tokens < 400_000
    chat = Chat(50_000, system_tokens=100_000) if shared else Chat(150_000)
    assert (rig.ask(chat) in rig.served) == shared


def test_requests_that_never_come_back_are_never_held():
    rig = Queued()
    for _ in range(40):
        assert rig.ask(Chat()) in rig.served
        rig.wait(1)


def test_a_prompt_larger_than_any_cache_does_not_wait(full):
    assert full.ask(Chat(CACHE_TOKENS + 1000)) in full.served


def test_the_hash_policy_bypasses_the_queue(full):
    full.state.set_policy("hash", full.now)
    assert full.ask(Chat(100_000)) in full.served


def test_a_burst_at_a_fresh_router_is_let_in_only_as_far_as_the_stated_size():
    rig = Queued()
    asked = [rig.ask(Chat()) for _ in range(20)]
    assert len(rig.order_of(asked)) == 9


def test_a_node_with_a_tier_of_unknown_size_is_not_held_to_the_size_of_its_gpus(full):
    full.nodes["a"].has_connector = True
    full.wait(1)
    assert full.ask(Chat(100_000)) in full.served


def test_a_question_passes_a_long_prompt_that_waits_for_room(full):
    long = full.ask(Chat(100_000))
    assert full.ask(Chat(8_000)) in full.served
    assert long not in full.served


def test_one_sessions_odd_miss_makes_no_other_warm_turn_wait(full):
    cache = full.nodes["a"].cache
    cache.record_miss(cache.since(0)[-1], traffic_tokens=0)
    assert full.ask(full.chats[0].grow()) in full.served


def test_a_workers_reports_of_evictions_teach_the_size():
    rig = Queued()
    cache = rig.nodes["a"].cache
    cache.capacity.stated_tokens = None
    rig.fill()
    capacities = []
    for _ in range(10):
        session, branch = cache.since(0)[0].key
        eviction = Eviction(version=1, session=session, branch=branch, node="a")
        rig.state.store.merge(eviction, rig.now)
        capacities.append(cache.capacity.tokens)
        rig.ask(Chat(), max_wait_seconds=0)
    assert capacities[0] == math.inf
    assert capacities[-1] == pytest.approx(SESSIONS * 50_000, rel=0.1)


def test_the_longest_waiter_is_let_in_though_no_session_ever_pauses():
    rig = Queued(wait_seconds=1000).fill()
    first, second = rig.ask(Chat(100_000)), rig.ask(Chat(100_000))
    while first not in rig.served:
        rig.wait(1)
        assert not rig.refused
    assert second not in rig.served
    assert first.wait_seconds > 9 * first.attempts[0].decision.chosen.prefill_seconds


def test_batch_work_is_never_forced_in_and_goes_after_interactive_work():
    rig = Queued(wait_seconds=1000).fill()
    batch = rig.ask(Chat(100_000), batch=True)
    rig.wait(500)
    interactive = rig.ask(Chat(100_000))
    rig.chats.clear()
    rig.wait(100)
    assert rig.order_of({batch, interactive}) == [interactive, batch]


@pytest.mark.usefixtures("unforced")
def test_tenants_share_the_room_by_weight():
    rig = Queued(wait_seconds=10_000).fill()
    light, heavy = Tenant("light", Key()), Tenant("heavy", Key(), weight=3)
    asked = [rig.ask(Chat(100_000), tenant) for tenant in (light, heavy) for _ in range(12)]
    rig.chats.clear()
    rig.wait(1000)
    assert sum(each.tenant is heavy for each in rig.order_of(asked)[:12]) == 9


@pytest.mark.usefixtures("unforced")
def test_a_tenant_below_its_share_goes_at_once_and_takes_the_room_of_one_above_its_own(full):
    heavy = Tenant("heavy", Key(), weight=100)
    assert full.ask(Chat(100_000)) not in full.served
    started = []
    full.serve = started.append
    asked = full.ask(Chat(200_000), heavy)
    full.review()
    assert [each.request for each in started] == [asked]
    full.review()
    next_turn = full.ask(full.chats[0].grow(20))
    assert full.scheduler.queue.waits[next_turn].wait.reason == "room"


def test_batch_work_waits_for_prefill_time_though_the_cache_has_room():
    rig = Queued().fill(sessions=2)
    rig.start(Chat(100_000))
    batch = rig.ask(Chat(), batch=True)
    assert rig.scheduler.queue.waits[batch].wait.reason == "prefill"
    assert rig.ask(rig.chats[0].grow(20)) in rig.served


@pytest.mark.usefixtures("unforced")
def test_a_step_looks_at_the_nodes_once_however_many_tenants_wait(full, monkeypatch):
    for number in range(200):
        full.ask(Chat(CACHE_TOKENS // 2), Tenant(f"tenant-{number}", Key(), batch=True))
    gate = full.scheduler.gate
    monkeypatch.setattr(gate, "opening", Mock(wraps=gate.opening))
    assert full.scheduler.step(full.now) == []
    assert (len(full.scheduler.queue), gate.opening.call_count) == (200, 1)


@pytest.mark.usefixtures("unforced")
def test_past_its_limit_a_request_is_refused_and_keeps_its_place(full):
    early = full.ask(chat := Chat(100_000))
    full.wait(100)
    later = full.ask(Chat(100_000))
    full.wait(25)
    assert full.refused[early].status == 503 and 1 <= full.refused[early].retry_seconds <= 60
    again = full.ask(chat)
    full.chats.clear()
    full.wait(80)
    assert full.order_of({later, again}) == [again, later]


@pytest.mark.usefixtures("unforced")
def test_a_running_session_that_has_gone_cold_may_wait_three_times_as_long():
    rig = Queued()
    rig.ask(chat := Chat(200_000))
    rig.wait(300)
    request = rig.fill(sessions=9).ask(chat.grow())
    rig.wait(340)
    assert request in rig.scheduler.queue.waits
    rig.wait(25)
    assert request in rig.refused


@pytest.mark.usefixtures("unforced")
def test_a_request_that_has_changed_lines_is_refused_once(full):
    queue = full.scheduler.queue
    full.wait(10)
    first, second = full.ask(Chat(100_000)), full.ask(Chat(100_000), max_wait_seconds=10)
    wait = queue.waits[second].wait
    queue.remove(second, full.now)
    queue.add(second, wait, full.now)
    full.wait(15)
    assert list(full.refused) == [second] and list(queue.waits) == [first]


def test_a_session_that_leaves_a_full_home_is_not_said_to_have_lost_it(monkeypatch):
    rig = Queued()
    rig.ask(chat := Chat(200_000))
    rig.wait(300)
    rig.fill(sessions=9).state.add_node(Node("b"))
    monkeypatch.setattr("kvhome.scheduling.placement.cost.MOVE_TOKENS", 10**9)
    [attempt] = rig.ask(chat.grow()).attempts
    assert (attempt.node.name, attempt.reason) == ("b", "moved-busy")


def test_a_tiny_first_turn_is_no_way_past_the_queue(full):
    assert full.ask(chat := Chat(10)) in full.served
    assert full.ask(chat.grow(100_000)) not in full.served


def test_a_prompt_waits_for_a_node_that_can_take_it_and_holds_up_no_shorter_one(full):
    full.state.add_node(short := Node("short"))
    short.max_tokens = 32_000
    too_long, fitting = full.ask(Chat(100_000)), full.ask(Chat(20_000))
    assert too_long in full.scheduler.queue.waits and fitting.attempts[0].node is short
    grown = full.ask(chat := Chat(25_000), out_of_reach=lambda: [full.nodes["a"]])
    assert grown in full.served
    assert all(each.node is not short for each in full.ask(chat.grow(20_000)).attempts)


def test_another_models_larger_cache_makes_no_oversized_prompt_wait(full):
    full.state.add_node(other := Node("other"))
    other.models = {"another": {}}
    assert full.ask(Chat(CACHE_TOKENS + 1000)) in full.served


def test_waiting_bodies_leave_memory_for_warm_turns():
    rig = Queued(body_bytes=1000).fill()
    cold = [rig.ask(Chat(100_000), body_bytes=200) for _ in range(5)]
    assert [each in rig.refused for each in cold] == [False, False, True, True, True]
    assert rig.ask(rig.chats[0].grow(), body_bytes=500) in rig.served


@pytest.mark.usefixtures("unforced")
@pytest.mark.parametrize("cut_off", [False, True])
def test_a_replica_lets_one_with_a_longer_waiter_act_first_as_long_as_it_can_hear_it(cut_off):
    one, other = Queued(), Queued("other")
    join(one, other)
    one.state.store.write(one.state.own_replica(), one.now)
    waiter = one.fill().ask(Chat(100_000))
    record = other.state.own_replica()
    record.longest_wait_seconds["sim"] = 100
    other.state.store.write(record, one.now)
    one.state.cut_off = cut_off
    one.now += 60
    one.review()
    assert (waiter in one.served) == cut_off
    one.now += HEARING_SECONDS
    one.review()
    assert waiter in one.served


@pytest.mark.usefixtures("unforced")
def test_the_replica_whose_first_tenant_holds_least_acts_first_however_long_others_have_waited():
    one, other = Queued(), Queued("other")
    join(one, other)
    newcomer = one.fill().ask(Chat(400_000), Tenant("new", Key(), weight=0.1))
    one.review()
    record = other.state.own_replica()
    record.longest_wait_seconds["sim"] = 100
    other.state.store.write(record, one.now)
    LoadPublisher(one.state).report(one.now)
    assert newcomer not in one.served
    one.nodes["a"].cache.capacity.stated_tokens *= 10
    one.review()
    assert newcomer in one.served


def test_a_warm_turn_waits_while_its_cache_is_overfull_and_that_spares_the_others(full):
    full.nodes["a"].cache.capacity.stated_tokens = (SESSIONS - 0.4) * 50_000
    paused, *others = (full.ask(chat.grow(20)) for chat in reversed(full.chats))
    assert paused not in full.served
    assert all(each in full.served for each in others[:-1])


def test_a_small_prompt_needs_no_room_even_in_an_overfull_cache(full):
    full.nodes["a"].cache.capacity.stated_tokens = (SESSIONS - 1) * 50_000
    assert full.ask(Chat(4_000)) in full.served
    assert full.ask(Chat(20_000)) not in full.served


@pytest.mark.usefixtures("unforced")
def test_a_place_in_the_queue_is_kept_across_replicas():
    one, other = Queued(), Queued("other")
    join(one, other)
    first = one.fill().ask(chat := Chat(100_000))
    one.wait(125)
    assert first in one.refused
    again = other.ask(chat)
    assert again.arrived_at - again.first_asked_at == pytest.approx(first.wait_seconds)


def test_the_longest_waiter_is_let_in_though_its_node_is_never_free_of_prefill():
    rig = Queued(wait_seconds=1000).fill()
    longest = rig.ask(Chat(100_000))
    for _ in range(200):
        rig.now += 3
        for chat in rig.chats:
            rig.ask(chat.grow(20))
        busy = rig.start(Chat(30_000))
        rig.review()
        busy.retract(rig.now)
        if longest in rig.served:
            break
    assert longest in rig.served


def test_a_system_prompt_that_no_other_session_has_needs_room_and_counts_towards_a_share(full):
    assert full.ask(Chat(100, system_tokens=100_000)) not in full.served
    rig = Queued()
    asked = rig.ask(Chat(100, system_tokens=100_000), Tenant("one", Key()))
    held_tokens = rig.nodes["a"].cache.working_set.tokens_by_owner[asked.owner]
    assert held_tokens == pytest.approx(100_000, rel=0.05)


@pytest.mark.usefixtures("unforced")
def test_a_waiter_takes_a_node_that_has_come_within_its_reach(full):
    full.state.add_node(other := Node("b"))
    unreachable = [other]
    waiter = full.ask(Chat(100_000), out_of_reach=lambda: unreachable)
    full.wait(6)
    assert waiter not in full.served
    unreachable.clear()
    full.wait(3)
    assert waiter.attempts[0].node is other


@pytest.mark.usefixtures("unforced")
def test_a_waiter_goes_once_another_session_has_brought_its_beginning_in(full):
    waiter = full.ask(Chat(1_000, system_tokens=90_000))
    full.wait(6)
    assert waiter not in full.served
    full.ask(Chat(1_000, system_tokens=90_000), max_wait_seconds=0)
    full.wait(3)
    assert waiter in full.served


def test_an_engine_with_a_full_queue_is_no_way_past_another_nodes_full_cache(full):
    full.state.add_node(other := Node("b"))
    other.health.record_fault(Fault.BUSY, "it answered 429", True, full.now)
    request = full.ask(Chat(100_000))
    assert full.scheduler.queue.waits[request].wait.reason == "busy"


@pytest.mark.usefixtures("unforced")
@pytest.mark.parametrize("can_use_it", [True, False])
def test_room_is_held_for_a_tenant_below_its_share_only_on_nodes_that_it_can_use(can_use_it):
    rig = Queued().fill(sessions=6)
    rig.state.add_node(other := Node("b"))
    other.cache.capacity.stated_tokens = CACHE_TOKENS
    reach = {"out_of_reach": lambda: [other] if can_use_it else [rig.nodes["a"]]}
    rig.start(Chat(CACHE_TOKENS - 20_000), on="b")
    modest = rig.ask(Chat(CACHE_TOKENS - 50_000), Tenant("modest", Key()), **reach)
    rig.review()
    assert modest not in rig.served
    assert (rig.ask(Chat(50_000)) in rig.served) != can_use_it


def test_a_small_session_is_not_paused_in_an_overfull_cache(full):
    full.ask(chat := Chat(2_000))
    full.nodes["a"].cache.capacity.stated_tokens = (SESSIONS - 1) * 50_000
    assert full.ask(chat.grow(20)) in full.served


def test_nodes_needed_counts_no_waiters_beginning_that_a_node_holds_already():
    def needed_with(system_tokens):
        rig = Queued().fill(sessions=6, system_tokens=100_000)
        for _ in range(10):
            assert rig.ask(Chat(150_000, system_tokens=system_tokens)) not in rig.served
        return rig.scheduler.room.nodes_needed("sim", rig.now)

    assert needed_with(100_000) == pytest.approx(needed_with(0), rel=0.05)
