"""Each constant that steers a decision, with the value that switches its mechanism off."""

from typing import NamedTuple


class Ablation(NamedTuple):
    # Its module and name, such as kvhome.scheduling.room.FILL.
    constant: str
    # A Python literal, or inf.
    off: str
    # Patterns for the loads to try it on.
    loads: tuple[str, ...] = ("*",)


LEARNED = ("linear-2x", "template-system")

ABLATIONS = [
    Ablation("kvhome.scheduling.gate.LONGEST_WAITER_SHARE", "1e-9", ("tenants-late",)),
    Ablation("kvhome.scheduling.gate.SMALL_SHARE", "0", ("mixed",)),
    Ablation("kvhome.scheduling.room.FILL", "1", ("mixed",)),
    Ablation("kvhome.scheduling.room.SERIAL_PREFILL_FILL", "inf", ("burst", "node-dies")),
    Ablation("kvhome.scheduling.room.OVERLAP_TURNS", "1", ("mixed",)),
    Ablation("kvhome.scheduling.room.TRIAL_FILLS", "0", ("burst-in-10s",)),
    Ablation("kvhome.scheduling.room.MIN_POOL_HITS", "0", ("pool-dies",)),
    Ablation("kvhome.scheduling.precedence.HEARING_SECONDS", "0", ("replicas-tenants",)),
    Ablation("kvhome.scheduling.shares.RECLAIM_PART", "1", ("tenants-weights",)),
    Ablation("kvhome.scheduling.shares.SERVICE_GROWTH", "1", ("tenants-weights",)),
    Ablation("kvhome.scheduling.scheduler.RUNNING_PATIENCE", "1", ("agents-3x",)),
    Ablation("kvhome.placement.capacity.MIN_SESSIONS", "1", LEARNED),
    Ablation("kvhome.placement.capacity.MAX_CHANCE", "1", LEARNED),
    Ablation("kvhome.placement.capacity.CLEARLY", "1", ("linear-2x", "host-unstated")),
    Ablation("kvhome.placement.capacity.RECOVERY", "1", ("linear-2x", "agents-2x-unstated")),
    Ablation("kvhome.placement.pauses.BATCH_WEIGHT", "1", ("batch",)),
    Ablation("kvhome.placement.pauses.NEAR_ENOUGH", "1", ("agents-2x",)),
    Ablation("kvhome.placement.cost.COMPUTE_MULTIPLE", "1", ("unequal-nodes", "host-stated")),
    Ablation("kvhome.placement.cost.STUCK_SHARE", "0", ("busy",)),
    Ablation("kvhome.placement.cost.MOVE_TOKENS", "0", ("busy-pool",)),
    Ablation("kvhome.placement.cost.STREAM_TOKENS", "0", ("busy-pool", "pool")),
    Ablation("kvhome.placement.splitting.WARM_WAIT_WEIGHT", "1", ("split-busy",)),
    Ablation("kvhome.placement.crowding.CROWDING", "0", ("busy",)),
    Ablation("kvhome.placement.crowding.TOLERATED_EXCESS", "inf", ("many-nodes",)),
    Ablation("kvhome.placement.crowding.EMPTY_FLEET_SESSIONS", "1e-9", ("busy", "many-nodes")),
    Ablation("kvhome.placement.crowding.FILL_SECONDS", "1e-9", ("node-joins",)),
    Ablation("kvhome.placement.rates.HOPE_OF_HITS", "0", ("pool-returns",)),
    Ablation("kvhome.placement.rates.HOPE_OF_SPEED", "0", ("pool-returns-uncounted",)),
]
