"""The figures of one run, and their medians over seeds."""

from collections.abc import Sequence
from statistics import median

from msgspec import Struct
from msgspec.structs import astuple


class Figures(Struct):
    """Of one kind of request. Waits are for the first token, from the request's arrival."""

    turns: float
    hit_rate: float
    # In these percentiles, a request that was ever refused has waited for ever.
    p50_seconds: float
    p95_seconds: float
    # The same p95, with each wait counted in cold prefills.
    p95_prefills: float
    # As clients saw it, through any refusals that they tried again after.
    longest_seconds: float
    refused: float
    waited_for_room: float


class Outcome(Struct):
    kinds: dict[str, Figures]
    turns: float
    first_half_turns: float
    # What kvhome says, or for the contender that sizes a fleet, the truth. The others say nothing.
    nodes_needed: float | None = None


def median_of(outcomes: Sequence[Outcome]) -> Outcome:
    """Each figure's median is taken by itself."""
    kinds = {}
    for kind in dict.fromkeys(kind for each in outcomes for kind in each.kinds):
        rows = [astuple(each.kinds[kind]) for each in outcomes if kind in each.kinds]
        kinds[kind] = Figures(*map(median, zip(*rows, strict=True)))
    needed = [each.nodes_needed for each in outcomes if each.nodes_needed is not None]
    return Outcome(
        kinds,
        turns=median(each.turns for each in outcomes),
        first_half_turns=median(each.first_half_turns for each in outcomes),
        nodes_needed=median(needed) if needed else None,
    )
