"""kvhome's own scheduler, in replicas that hear from each other late.

They are told only what a real one is: the request, the times of its first and last tokens, the
engine's usage, and what a check of each engine shows.

No other module of the simulation knows the router's scheduling or placement. The judge in
benchmarks/ runs this same module on the last release's router too.
"""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from itertools import count, cycle

from xxhash import xxh3_64_intdigest

from kvhome.admin.fleet_view import view_queues
from kvhome.engines.dialect import EngineMetrics, RankLoad
from kvhome.errors import Refusal
from kvhome.fleet.checks import CHECK_SECONDS, FOLLOW_UP_SECONDS, INSPECT_EVERY_CHECKS
from kvhome.fleet.readings import Readings
from kvhome.placement.decision import Placer
from kvhome.placement.health import Fault
from kvhome.placement.node import Node, Role
from kvhome.placement.prefix_map import BranchKey
from kvhome.placement.reporter import COUNTS_SECONDS, Reporter
from kvhome.placement.state import FleetState
from kvhome.placement.store import Record
from kvhome.placement.usage import Usage
from kvhome.prompt.client_id import ClientId
from kvhome.prompt.fingerprint import Key
from kvhome.prompt.parsed import ParsedRequest
from kvhome.scheduling.admission import Limits
from kvhome.scheduling.deadlines import SWEEP_SECONDS
from kvhome.scheduling.drains import DRAIN_SECONDS, STEP_SECONDS, DrainPlanner, Move
from kvhome.scheduling.request import Attempt, Request, WaitReason
from kvhome.scheduling.scheduler import Scheduler
from kvhome.scheduling.tenant import Tenant
from kvhome_loadtest.simulation.clients import MODEL
from kvhome_loadtest.simulation.clock import Clock
from kvhome_loadtest.simulation.machine import ClientTurn, Machine, Watcher
from kvhome_loadtest.simulation.scenario import Scenario
from kvhome_workers.simulated.job import Job

KEY = Key()
METRICS_FIELDS = {field.name for field in fields(EngineMetrics)}


class Replicas:
    def __init__(self, scenario: Scenario, machines: Sequence[Machine], clock: Clock) -> None:
        self.all = [Replica(f"r{number}", scenario, clock) for number in range(scenario.replicas)]
        self._rotation = cycle(self.all)
        self._clock, self._delay_seconds = clock, scenario.state_delay
        for replica in self.all:
            if len(self.all) > 1:
                replica.state.store.publish = partial(self._publish, replica)
                replica.share()
        for machine in machines:
            self.notice(machine)

    def send(self, turn: ClientTurn) -> None:
        next(self._rotation).send(turn)

    def notice(self, machine: Machine) -> None:
        """Of what an operator does: adding a node, or draining one. Nobody announces a crash."""
        for replica in self.all:
            replica.notice(machine)

    def nodes_needed(self) -> float:
        """What an operator would read from one replica, summed over its queues."""
        queues = view_queues(self.all[0].scheduler, self._clock.now)
        return sum(queue.nodes_needed for queue in queues.values())

    def _publish(self, writer: "Replica", record: Record) -> None:
        def deliver(wire: bytes = record.SerializeToString()) -> None:
            for replica in self.all:
                if replica is not writer:
                    replica.state.store.merge(type(record).FromString(wire), self._clock.now)

        self._clock.after(self._delay_seconds, deliver)


class Replica:
    """Stands in for the sockets and timers around the scheduler, and decides nothing itself."""

    def __init__(self, name: str, scenario: Scenario, clock: Clock) -> None:
        self.state = FleetState(name)
        self.scheduler = Scheduler(Placer(self.state, scenario.pool, scenario.handoff), Limits())
        self.scheduler.set_alarm = self._set_alarm
        self._scenario, self._clock = scenario, clock
        self._machines: dict[str, Machine] = {}
        self._open: dict[Request, ClientTurn] = {}
        self._kept: dict[BranchKey, ClientTurn] = {}
        self._planner = DrainPlanner(self.state, self._kept if scenario.pool else None)
        self._reporter = Reporter(self.state)
        self._reporting = self._carrying = False
        self._report_after, self._alarms = 0.0, 0
        clock.every(SWEEP_SECONDS, self._tidy)

    def share(self) -> None:
        self.state.store.write(self.state.own_replica(), self._clock.now)
        self.state.load.on_news = self._report_soon
        self._clock.every(COUNTS_SECONDS, self._report_soon)

    def notice(self, machine: Machine) -> None:
        state, now = self.state, self._clock.now
        if machine.name not in state.nodes:
            self._machines[machine.name] = machine
            node = Node(machine.name, url=machine.name, role=Role(machine.role))
            adapters = {name: {"id": name, "parent": MODEL} for name in self._scenario.adapters}
            node.models = {MODEL: {"id": MODEL}, **adapters}
            state.add_node(node)
            check = partial(self._check, node, Readings(state), count())
            node.health.joined_at = now
            node.health.check_soon = partial(self._clock.after, FOLLOW_UP_SECONDS, check)
            self._clock.every(CHECK_SECONDS, check)
            check()
        if machine.draining:
            state.change_node(state.nodes[machine.name], now, drain=1, drain_seconds=DRAIN_SECONDS)
            if not self._carrying:
                self._carrying = True
                self._clock.after(0, self._carry)

    def send(self, turn: ClientTurn) -> None:
        client = ClientId(xxh3_64_intdigest(turn.conversation.encode()) if turn.has_id else 0)
        sender = turn.client
        tenant = Tenant(sender.tenant, KEY, weight=sender.weight, batch=sender.batch)
        request = Request(tenant, {}, self._clock.now, batch=sender.batch, model=sender.model)
        request.parsed = ParsedRequest(
            turn.fingerprint, client, self._scenario.stream, False, turn.output_tokens
        )
        try:
            self.scheduler.admission.enter(request, self._clock.now)
        except Refusal as refusal:
            return turn.refused(refusal.retry_seconds)
        self._open[request] = turn
        return self._place(request)

    def _place(self, request: Request) -> None:
        try:
            if attempt := self.scheduler.place(request, self._clock.now):
                self._forward(attempt)
            else:
                self._open[request].is_held = True
        except Refusal as refusal:
            self._refuse(request, refusal)

    def _set_alarm(self, when: float) -> None:
        self._alarms += 1
        self._clock.at(max(when, self._clock.now), partial(self._end_waits, self._alarms))

    def _end_waits(self, alarm: int) -> None:
        for request, result in (
            self.scheduler.step(self._clock.now) if alarm == self._alarms else ()
        ):
            turn = self._open[request]
            turn.is_held = False
            if request.wait_reason is WaitReason.ROOM:
                turn.waited_for_room = True
            if isinstance(result, Attempt):
                self._forward(result)
            else:
                self._refuse(request, result)

    def _forward(self, attempt: Attempt) -> None:
        self._open[attempt.request].first_leg = None
        try:
            leg = self.scheduler.split(attempt, self._clock.now)
        except Refusal as refusal:
            return self._refuse(attempt.request, refusal)
        return self._prefill(leg, attempt) if leg else self._decode(attempt)

    def _prefill(self, leg: Attempt, attempt: Attempt) -> None:
        machine, turn = self._machines[leg.node.name], self._open[leg.request]
        if not machine.up:
            self._record_fault(leg, Fault.UNREACHABLE)
            return self._forward(attempt)
        ended = partial(self._prefilled, leg, attempt)
        job = machine.prefill(turn, ended, self._scenario.handoff)
        self.scheduler.deadlines.watched[leg] = partial(machine.abort, job)
        return None

    def _prefilled(self, leg: Attempt, attempt: Attempt, job: Job) -> None:
        self.scheduler.deadlines.watched.pop(leg, None)
        if job.phase != "done":
            self._record_fault(leg, Fault.ERROR)
            return self._forward(attempt)
        self._take_usage(leg, job)
        self.scheduler.record_output(leg, True, self._clock.now)
        self.scheduler.finish(leg, self._clock.now)
        return self._decode(attempt)

    def _decode(self, attempt: Attempt) -> None:
        machine, turn = self._machines[attempt.node.name], self._open[attempt.request]
        if not machine.up:
            if turn.first_leg:
                turn.first_leg.machine.free(turn.first_leg.job)
            return self._fail(attempt, Fault.UNREACHABLE)
        first_token = partial(self._output, attempt) if self._scenario.stream else lambda: None
        watcher = Watcher(partial(self._ended, attempt), first_token)
        job = machine.answer(turn, watcher)
        self.scheduler.deadlines.watched[attempt] = partial(machine.abort, job)
        return None

    def _output(self, attempt: Attempt) -> None:
        decision, attempt.request.responded = attempt.decision, True
        if self._scenario.pool and decision and not decision.lineage.side_call:
            self._kept.pop(key := decision.lineage[:2], None)
            self._kept[key] = self._open[attempt.request]
            self._planner.served(key, decision.node)
        self.scheduler.record_output(attempt, self._scenario.stream, self._clock.now)

    def _ended(self, attempt: Attempt, job: Job) -> None:
        self.scheduler.deadlines.watched.pop(attempt, None)
        if job.phase != "done":
            return self._fail(attempt, Fault.ERROR, job)
        if not attempt.has_output:
            self._output(attempt)
        self._take_usage(attempt, job)
        return self._answer(attempt.request, job)

    def _take_usage(self, attempt: Attempt, job: Job) -> None:
        """After a transfer an engine repeats the prefill node's count of cached tokens."""
        turn = self._open[attempt.request]
        counted = turn.cached_tokens(job) if job.transferred else job.cached_tokens
        cached_tokens = counted if self._scenario.report_cached else None
        attempt.usage = Usage(job.prompt.tokens, cached_tokens, job.output_tokens)
        attempt.whole = True

    def _record_fault(self, attempt: Attempt, fault: Fault) -> None:
        self.scheduler.record_fault(attempt, fault, "it has crashed", self._clock.now)
        self.scheduler.finish(attempt, self._clock.now)

    def _fail(self, attempt: Attempt, fault: Fault, job: Job | None = None) -> None:
        self._record_fault(attempt, fault)
        if self.scheduler.may_retry(attempt.request, self._clock.now):
            self._place(attempt.request)
        else:
            self._answer(attempt.request, job)

    def _answer(self, request: Request, job: Job | None = None) -> None:
        self.scheduler.close(request, self._clock.now)
        where = (
            (request.attempts[-1].node.name, request.attempts[-1].reason) if job else (None, None)
        )
        self._open.pop(request).answer(job, *where)

    def _refuse(self, request: Request, refusal: Refusal) -> None:
        self.scheduler.close(request, self._clock.now)
        self._open.pop(request).refused(refusal.retry_seconds)

    def _check(self, node: Node, readings: Readings, checks: "count[int]") -> None:
        machine, health, now = self._machines[node.name], node.health, self._clock.now
        if not machine.up:
            health.record_check_failed(Fault.UNREACHABLE, "cannot connect", now, now)
            return
        if next(checks) % INSPECT_EVERY_CHECKS == 0 or not health.usable:
            readings.take_in([node], self._metrics(machine), now)
        health.record_check_passed(None, now)
        if health.needs_probe(bool(node.ledger.requests), now):
            health.record_probe(None, "", now, now)
        self.state.on_news()

    def _metrics(self, machine: Machine) -> EngineMetrics:
        """What vLLM would state. No label of its shows a sliding window."""
        model, settings = machine.model, machine.model.settings
        host_tokens = settings.host_cache_tokens if settings.state_host_cache else 0
        stated = {
            "cache_tokens": int(settings.cache_tokens * self._scenario.stated_cache) or None,
            "block_tokens": settings.block_size,
            "checkpoints_only": settings.cache_kind == "linear",
            "host_cache_tokens": host_tokens or None,
        }
        metrics = EngineMetrics(started_at=machine.started_at)
        for name in stated.keys() & METRICS_FIELDS:
            setattr(metrics, name, stated[name])
        metrics.ranks[0] = RankLoad(model.running_requests, model.waiting_requests)
        return metrics

    def _tidy(self) -> None:
        for attempt in self.scheduler.deadlines.watched:
            attempt.chunks += attempt.has_output  # the engine model does not send each token
        self.scheduler.tidy(self._clock.now)

    def _carry(self) -> None:
        for move in self._planner.step(self._clock.now):
            turn = self._kept[move.key]
            done = partial(self._carried, move, turn.fingerprint.size)
            self._machines[move.home.name].prefetch(turn.prompt, done)
        nodes = self.state.nodes.values()
        self._carrying = any(n.draining and (n.ledger.in_flight or not n.closed) for n in nodes)
        if self._carrying:
            self._clock.after(STEP_SECONDS, self._carry)

    def _carried(self, move: Move, size: int, found_share: float) -> None:
        self._planner.finish(move, size, found_share, self._clock.now)

    def _report_soon(self) -> None:
        if not self._reporting:
            self._reporting = True
            self._clock.at(max(self._clock.now, self._report_after), self._report)

    def _report(self) -> None:
        self._reporting = False
        self._report_after = self._clock.now + self._reporter.report(self._clock.now)
