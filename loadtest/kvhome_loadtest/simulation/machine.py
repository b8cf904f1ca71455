"""An engine model that runs on the clock, and the requests that it has."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kvhome.prompt.fingerprint import Fingerprint
from kvhome_loadtest.simulation.clock import Clock
from kvhome_workers.simulated.blocks import Prompt
from kvhome_workers.simulated.job import Job
from kvhome_workers.simulated.model import EngineModel


@dataclass(slots=True, eq=False)
class ClientTurn:
    conversation: str
    has_id: bool
    prompt: Prompt
    fingerprint: Fingerprint
    output_tokens: int
    # For its client: how it ended, where and why there. With no job, no node would take it.
    answer: Callable[[Job | None, str | None, str | None], None]
    # For a refusal, with its Retry-After if it has one.
    refused: Callable[[int | None], None] = lambda retry_seconds: None


@dataclass(slots=True)
class Watcher:
    """Whoever sent a job. `ended` is also called for one that a crash cut."""

    ended: Callable[[Job], None]
    first_token: Callable[[], None] = lambda: None


class Machine:
    def __init__(self, name: str, model: EngineModel, clock: Clock) -> None:
        self.name, self.model = name, model
        self.up, self.draining = True, False
        # As its metrics give it, in which 0 would mean unknown.
        self.started_at = clock.now + 1
        self.jobs: dict[Job, Watcher] = {}
        self._clock = clock
        self._wake_at = math.inf

    def submit(self, prompt: Prompt, output_tokens: int, watcher: Watcher) -> Job:
        job = self.model.submit(prompt, output_tokens, self._clock.now)
        self.jobs[job] = watcher
        self._sleep()
        return job

    def prefetch(self, prompt: Prompt, done: Callable[[float], None]) -> None:
        """`done` is given the share of the prompt that the pool had."""
        load = self.model.prefetch(prompt, self._clock.now)
        self._sleep()
        self._clock.at(load.done_at, lambda: done(load.blocks / max(1, len(prompt.blocks))))

    def abort(self, job: Job) -> None:
        self._wake()
        if watcher := self.jobs.pop(job, None):
            self.model.abort(job, self._clock.now)
            self._sleep()
            watcher.ended(job)

    def crash(self) -> None:
        self.up = False
        self._wake()
        for job in self.model.restart(self._clock.now):
            self.jobs.pop(job).ended(job)

    def _sleep(self) -> None:
        if (wake_at := self.model.wake_at) < self._wake_at:
            self._wake_at = wake_at
            self._clock.at(wake_at, self._alarm)

    def _alarm(self) -> None:
        if self._clock.now == self._wake_at:  # otherwise an earlier alarm has replaced this one
            self._wake()

    def _wake(self) -> None:
        self._wake_at = math.inf
        for kind, job, _ in self.model.advance(self._clock.now):
            if kind == "first_token":
                self.jobs[job].first_token()
            else:
                self.jobs.pop(job).ended(job)
        self._sleep()
