"""Where requests sleep while they are in the scheduler's queue."""

import asyncio
import logging

from kvhome.errors import Refusal
from kvhome.plumbing import clock
from kvhome.plumbing.signal import Signal
from kvhome.scheduling.attempt import Attempt
from kvhome.scheduling.request import Request
from kvhome.scheduling.scheduler import Ended, Scheduler

log = logging.getLogger(__name__)


class Alarm:
    def __init__(self) -> None:
        self.rung = Signal[()]()
        self._timer: asyncio.TimerHandle | None = None

    def set(self, when: float) -> None:
        """In place of any time that was set before."""
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(when - clock.now(), self.rung.emit)


class Waiters:
    def __init__(self, scheduler: Scheduler, alarm: Alarm) -> None:
        """The alarm is the one that the scheduler sets."""
        self._scheduler = scheduler
        self._answers: dict[Request, asyncio.Future[Attempt]] = {}
        alarm.rung.subscribe(self._end_waits)

    async def wait(self, request: Request) -> Attempt:
        """For a request that the scheduler has queued. Raises `Refusal`."""
        self._answers[request] = asyncio.get_running_loop().create_future()
        try:
            return await self._answers[request]
        finally:
            del self._answers[request]

    def _end_waits(self) -> None:
        for request, result in self._step():
            answer = self._answers[request]
            if answer.done():
                continue  # Its client has just left, and the request is about to be closed.
            if isinstance(result, Attempt):
                answer.set_result(result)
            else:
                answer.set_exception(result)

    def _step(self) -> list[Ended]:
        """A step that fails may have taken any waiter off the queue, so all are sent away."""
        try:
            return self._scheduler.step(clock.now())
        except Exception:
            log.exception("the scheduler failed")
            return [(each, Refusal(503, "Internal error. Try again.")) for each in self._answers]
