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
from kvhome.placement.decision import Placer
from kvhome.placement.node import Node
from kvhome.placement.reservation import Reservation
from kvhome.placement.state import Record, SharedState
from kvhome.placement.usage import Usage
from kvhome.prompt.client_id import ClientId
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
                replica.state.publish = partial(self._publish, replica)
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
                    replica.state.merge(type(record).FromString(wire), self._clock.now)

        self._clock.after(self._delay_seconds, deliver)


class Replica:
    def __init__(self, name: str, scenario: Scenario, clock: Clock) -> None:
        self.state = SharedState(name)
        self._placer = Placer(self.state, scenario.pool)
        self._scenario, self._clock = scenario, clock
        self._machines: dict[str, Machine] = {}
        clock.after(SCRAPE_SECONDS, self._scrape)

    def notice(self, machine: Machine) -> None:
        self._machines[machine.name] = machine
        node = self.state.nodes.setdefault(machine.name, Node(machine.name))
        node.fault = None if machine.up else "down"

    def send(self, request: Request) -> None:
        clock, name = self._clock, request.conversation.encode()
        client = ClientId(xxh3_64_intdigest(name) if request.has_id else 0)
        down = [node for node in self.state.nodes.values() if node.fault]
        try:
            decision = self._placer.decide(request.fingerprint, client, clock.now, down)
        except Refusal:
            return request.answer(None, None, None)
        streamed, machine = self._scenario.stream, self._machines[decision.node.name]
        reservation = Reservation(self._placer, decision, streamed, clock.now)

        def first_token() -> None:
            if streamed:
                reservation.first_token(clock.now)

        def ended(job: Job) -> None:
            if job.first_token_at == math.inf:
                reservation.retract(clock.now)
                return self.send(request)
            reservation.settle(self._usage(job), clock.now)
            return request.answer(job, machine.name, decision.reason.value)

        machine.submit(request.prompt, request.output_tokens, Watcher(ended, first_token))
        return None

    def _usage(self, job: Job) -> Usage:
        if job.phase != "done":
            return Usage()
        cached_tokens = job.cached_tokens if self._scenario.report_cached else None
        return Usage(job.prompt.tokens, cached_tokens, job.output_tokens)

    def _scrape(self) -> None:
        self.state.expire(self._clock.now)
        self._clock.after(SCRAPE_SECONDS, self._scrape)
