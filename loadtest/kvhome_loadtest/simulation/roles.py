"""How a simulated fleet divides prefill from decode."""

from enum import StrEnum
from typing import Literal

Handoff = Literal["nixl", "pool", "sglang"]


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    BOTH = "both"
