"""Sums over turns. Those of several replicas add up to the cluster's."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Struct

from kvhome.insight.record import Kind, Money, TurnRecord

# First-token times are counted in buckets, each this much wider than the one before.
BUCKET_RATIO = 1.05
SHORTEST_SECONDS = 0.0001


class Tally(Struct, kw_only=True):
    turns: int = 0
    failed: int = 0
    breaks: int = 0
    without_session_id: int = 0
    # Turns that followed an earlier one, and of those, the ones that ran on the same node.
    continued: int = 0
    stayed_home: int = 0

    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    # Prompt tokens of turns with no count of cached ones. They are in no rate.
    uncounted_tokens: int = 0
    output_tokens: int = 0
    reread_tokens: int = 0

    joules: float = 0.0
    priced_turns: int = 0
    # By currency, as prices can be changed.
    money: dict[str, Money] = {}

    @classmethod
    def of(cls, turn: TurnRecord) -> "Tally":
        continued = turn.previous_node is not None and not turn.failed
        money = {turn.currency: turn.money} if turn.currency and turn.money else {}
        return cls(
            turns=1,
            failed=int(turn.failed),
            breaks=int(turn.kind is Kind.BREAK),
            without_session_id=int(not turn.has_session_id),
            continued=int(continued),
            stayed_home=int(continued and turn.previous_node == turn.node),
            input_tokens=turn.input_tokens or 0,
            cache_read_tokens=turn.cache_read_tokens or 0,
            cache_write_tokens=turn.cache_write_tokens or 0,
            uncounted_tokens=(turn.prompt_tokens or 0) if turn.cache_read_tokens is None else 0,
            output_tokens=turn.output_tokens or 0,
            reread_tokens=turn.reread_tokens or 0,
            joules=turn.joules or 0.0,
            priced_turns=len(money),
            money=money,
        )

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    def add(self, other: "Tally") -> None:
        for name in _NUMBERS:
            if amount := getattr(other, name):
                setattr(self, name, getattr(self, name) + amount)
        for currency, money in other.money.items():
            self.money[currency] = self.money.get(currency, Money()) + money

    @property
    def counted_tokens(self) -> int:
        """What the hit rate is a share of. Output is left out."""
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens


_NUMBERS = tuple(name for name in Tally.__struct_fields__ if name != "money")


def bucket_of(seconds: float) -> int:
    return round(math.log(max(seconds, SHORTEST_SECONDS), BUCKET_RATIO))


def percentile(histograms: Iterable[Mapping[int, int]], share: float) -> float | None:
    counts: Counter[int] = sum(map(Counter, histograms), Counter())
    left = share * counts.total()
    for bucket in sorted(counts):
        if (left := left - counts[bucket]) <= 0:
            return BUCKET_RATIO**bucket
    return None
