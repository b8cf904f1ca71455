"""An engine model that also remembers how long its steps took."""

from bisect import bisect_right

from kvhome_loadtest.report.result import GAP_DECIMALS, TokenGap
from kvhome_workers.simulated.job import Job
from kvhome_workers.simulated.model import EngineModel
from kvhome_workers.simulated.pool import SharedPool
from kvhome_workers.simulated.settings import EngineSettings


class RecordingModel(EngineModel):
    """Each step gives every running stream one token, after any prefill that shares the step."""

    def __init__(self, settings: EngineSettings, pool: SharedPool | None = None) -> None:
        super().__init__(settings, pool)
        # Each has an entry for every stretch of steps. Its steps are taken to be equally long.
        self._ends: list[float] = []
        self._gaps: list[TokenGap] = []

    def token_gaps(self, job: Job) -> list[TokenGap]:
        """Of a job that is done."""
        first, last = (bisect_right(self._ends, at) for at in (job.first_token_at, job.ended_at))
        return self._gaps[first:last]

    def _finish_stretch(self, now: float) -> None:
        assert self._stretch
        steps = self._stretch.steps
        self._ends.append(now)
        self._gaps.append((round((now - self._stretch.start) / steps, GAP_DECIMALS), steps))
        super()._finish_stretch(now)
