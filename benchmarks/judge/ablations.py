"""Each constant that steers a decision, with the value that switches its mechanism off."""

from typing import NamedTuple


class Ablation(NamedTuple):
    # Its module and name, such as kvhome.scheduling.room.FILL.
    constant: str
    # A Python literal, or inf.
    off: str
    # Patterns for the loads to try it on.
    loads: tuple[str, ...] = ("*",)


FULL = ("mixed", "agents-2x")
SPARE = ("agents-spare", "pool")
LEARNED = ("linear-2x", "template-*")

ABLATIONS = [
    Ablation("kvhome.scheduling.gate.LONGEST_WAITER_SHARE", "1e-9", ("agents-3x", "tenants-late")),
    Ablation("kvhome.scheduling.room.FILL", "1", FULL),
    Ablation("kvhome.scheduling.room.SERIAL_PREFILL_FILL", "inf", ("burst", "node-dies")),
    Ablation("kvhome.scheduling.room.STAGGER", "0", ("replicas-mixed",)),
    Ablation("kvhome.scheduling.room.TRIAL_FILLS", "0", ("burst",)),
    Ablation("kvhome.scheduling.shares.SERVICE_GROWTH", "1", ("tenants-*",)),
    Ablation("kvhome.scheduling.scheduler.RUNNING_PATIENCE", "1", ("agents-3x",)),
    Ablation("kvhome.placement.cache.FULL_SHARE", "inf", ("agents-2x-unstated", "window-2x")),
    Ablation("kvhome.placement.capacity.MIN_SESSIONS", "1", LEARNED),
    Ablation("kvhome.placement.capacity.MAX_CHANCE", "1", LEARNED),
    Ablation("kvhome.placement.capacity.CLEARLY", "1", ("linear-2x", "host-unstated")),
    Ablation("kvhome.placement.capacity.RECOVERY", "1", ("linear-2x", "agents-2x-unstated")),
    Ablation("kvhome.placement.pauses.BATCH_WEIGHT", "1", ("batch",)),
    Ablation("kvhome.placement.pauses.NEAR_ENOUGH", "1", FULL),
    Ablation("kvhome.placement.cost.COMPUTE_MULTIPLE", "1", SPARE),
    Ablation("kvhome.placement.cost.STUCK_SHARE", "0", ("agents-spare", "unequal-nodes")),
    Ablation("kvhome.placement.cost.MOVE_TOKENS", "0", SPARE),
    Ablation("kvhome.placement.cost.STREAM_TOKENS", "0", SPARE),
    Ablation("kvhome.placement.cost.PATIENCE", "1", FULL),
    Ablation("kvhome.placement.crowding.CROWDING", "0", SPARE),
    Ablation("kvhome.placement.crowding.TOLERATED", "inf", SPARE),
    Ablation("kvhome.placement.prefix_match.DOUBTED_SHARE", "0", ("agents-2x", "window-2x")),
    Ablation("kvhome.placement.lateness.LATE_MULTIPLE", "0", ("split",)),
    Ablation("kvhome.placement.splitting.COPY_SHARE", "0", ("split",)),
    Ablation("kvhome.placement.splitting.COMPUTE_SHARE", "0", ("split",)),
]
