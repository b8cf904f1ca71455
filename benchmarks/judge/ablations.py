"""Each constant that steers a decision, with the value that switches its mechanism off."""

from typing import NamedTuple


class Ablation(NamedTuple):
    # Its module and name, such as kvhome.scheduling.room.FILL.
    constant: str
    # A Python literal, or inf.
    off: str
    # Patterns for the loads to try it on.
    loads: tuple[str, ...] = ("*",)


ABLATIONS = [
    Ablation("kvhome.scheduling.scheduler.RUNNING_PATIENCE", "1"),
]
