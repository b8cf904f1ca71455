"""What a load is: a fleet, the crowds that use it, and the targets that apply to it."""

from dataclasses import dataclass
from typing import Literal

from benchmarks.judge.crowds import Crowd
from kvhome_loadtest.simulation.scenario import Scenario


@dataclass(frozen=True)
class Load:
    fleet: Scenario
    crowds: tuple[Crowd, ...]
    # Turns count from this time on, for the fleet's `duration`.
    warmup_seconds: float = 400.0
    # The target that it is held to, beside those for any load and for its protected crowds.
    target: Literal["room to spare", "small requests", "burst"] | None = None
    # Whether to find how many nodes it truly needs. That takes equal nodes and a steady load.
    sized: bool = False
