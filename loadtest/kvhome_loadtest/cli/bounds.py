"""Numeric flags with limits. Unlike a plain comparison, these also refuse nan and inf."""

import math
from collections.abc import Callable
from typing import Annotated

from cyclopts import Parameter


def within(low: float, high: float = math.inf) -> Callable[[object, float | None], None]:
    def validate(_type: object, value: float | None) -> None:
        if value is not None and not (low <= value <= high and value < math.inf):
            span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:,}"
            raise ValueError(f"Must be {span}.")

    return validate


Count = Annotated[int | None, Parameter(validator=within(1, 1_000_000))]
Share = Annotated[float | None, Parameter(validator=within(0, 1))]
Amount = Annotated[float | None, Parameter(validator=within(0))]
