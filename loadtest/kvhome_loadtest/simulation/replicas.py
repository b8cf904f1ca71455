"""kvhome's own placement code, as replicas that hear from each other late.

They are told only what a real one is: the request, the times of its first and last tokens, the
engine's usage, and each engine's health, cache size and count of requests.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import cycle

from xxhash import xxh3_64_intdigest

from kvhome.errors import Refusal
from kvhome.placement.decision import Decision, Placer
from kvhome.placement.node import Node
from kvhome.placement.prefix_map import BranchKey
from kvhome.placement.reporter import COUNTS_SECONDS, Reporter
from kvhome.placement.reservation import Reservation
from kvhome.placement.state import FleetState
from kvhome.placement.store import Record
from kvhome.placement.usage import Usage
from kvhome.prompt.client_id import ClientId
from kvhome.scheduling.drains import DRAIN_SECONDS, STEP_SECONDS, DrainPlanner, Move
from kvhome_loadtest.simulation.clock import Clock
from kvhome_loadtest.simulation.machine import Machine, Request, Watcher
from kvhome_loadtest.simulation.scenario import Scenario
from kvhome_workers.simulated.job import Job

SCRAPE_SECONDS = 5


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

    def send(self, request: Request) -> None:
        next(self._rotation).send(request)

    def notice(self, machine: Machine) -> None:
        for replica in self.all:
            replica.notice(machine)

    def _publish(self, writer: "Replica", record: Record) -> None:
        def deliver(wire: bytes = record.SerializeToString()) -> None:
            for replica in self.all:
                if replica is not writer:
                    replica.state.store.merge(type(record).FromString(wire), self._clock.now)

        self._clock.after(self._delay_seconds, deliver)


class Replica:
    """What `Router`, `Carrier`, `share` and the health checks do around the placement code."""

    def __init__(self, name: str, scenario: Scenario, clock: Clock) -> None:
        self.state = FleetState(name)
        self._placer = Placer(self.state, scenario.pool)
        self._scenario, self._clock = scenario, clock
        self._machines: dict[str, Machine] = {}
        self._down: list[Node] = []
        self._kept: dict[BranchKey, Request] = {}
        self._planner = DrainPlanner(self.state, self._kept)
        self._reporter = Reporter(self.state)
        self._reporting = self._carrying = False
        self._report_after = 0.0
        clock.every(SCRAPE_SECONDS, self._scrape)

    def share(self) -> None:
        self.state.store.write(self.state.own_replica(), self._clock.now)
        self.state.load.on_news = self._report_soon
        self._clock.every(COUNTS_SECONDS, self._report_soon)

    def notice(self, machine: Machine) -> None:
        state, now = self.state, self._clock.now
        if machine.name not in state.nodes:
            self._machines[machine.name] = machine
            cache_tokens = machine.model.settings.cache_tokens
            state.add_node(Node(machine.name, cache_tokens=cache_tokens, joined_at=now))
        node = state.nodes[machine.name]
        if machine.up and node.fault:
            node.joined_at = now
            state.change_node(node, now, epoch=node.state.epoch + 1)
        node.fault = None if machine.up else "down"
        self._down = [each for each in state.nodes.values() if each.fault]
        if machine.draining:
            state.change_node(node, now, drain=1, drain_seconds=DRAIN_SECONDS)
            if not self._carrying:
                self._carrying = True
                self._clock.after(0, self._carry)

    def send(self, request: Request, held_seconds: float = 0.0) -> None:
        name = request.conversation.encode()
        client = ClientId(xxh3_64_intdigest(name) if request.has_id else 0)
        try:
            decision = self._placer.decide(request.fingerprint, client, self._clock.now, self._down)
        except Refusal:
            return request.answer(None, None, None)
        if hold := self._placer.hold_seconds(decision, held_seconds):
            return self._clock.after(hold, partial(self.send, request, held_seconds + hold))
        return self._forward(request, decision)

    def _forward(self, request: Request, decision: Decision) -> None:
        clock, streamed = self._clock, self._scenario.stream
        reservation = Reservation(self._placer, decision, streamed, clock.now)

        def first_token() -> None:
            if streamed:
                reservation.first_token(clock.now)
                self._keep(request, decision)

        def ended(job: Job) -> None:
            if job.first_token_at == math.inf:
                reservation.retract(clock.now)
                return self.send(request)
            reservation.settle(self._usage(job), clock.now)
            if not streamed:
                self._keep(request, decision)
            return request.answer(job, decision.node.name, decision.reason.value)

        machine = self._machines[decision.node.name]
        machine.submit(request.prompt, request.output_tokens, Watcher(ended, first_token))

    def _usage(self, job: Job) -> Usage:
        if job.phase != "done":
            return Usage()
        cached_tokens = job.cached_tokens if self._scenario.report_cached else None
        return Usage(job.prompt.tokens, cached_tokens, job.output_tokens)

    def _keep(self, request: Request, decision: Decision) -> None:
        session, branch, _, side_call = decision.lineage
        if self._scenario.pool and not side_call:
            self._kept.pop((session, branch), None)
            self._kept[session, branch] = request
            self._planner.served((session, branch), decision.node)

    def _carry(self) -> None:
        for move in self._planner.step(self._clock.now):
            request = self._kept[move.key]
            done = partial(self._carried, move, request.fingerprint.size)
            self._machines[move.home.name].prefetch(request.prompt, done)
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

    def _scrape(self) -> None:
        self.state.expire(self._clock.now)
        for name, node in self.state.nodes.items():
            model = self._machines[name].model
            node.ledger.observe(model.running_requests, model.waiting_requests, self._clock.now)
