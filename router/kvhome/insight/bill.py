"""Tokens and money, grouped by tenant, key, model, client or day."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from kvhome.insight.accounts import Account
from kvhome.insight.figures import Figures, figures
from kvhome.insight.periods import DAY
from kvhome.insight.tally import Tally

By = Literal["tenant", "key", "model", "client", "day"]
# The turn log's name for each.
COLUMNS: dict[By, str] = {
    "tenant": "tenant",
    "key": "key_id",
    "model": "model",
    "client": "client",
    "day": "day",
}
WHY_UNPRICED = {
    "no_price": "there is no price for it, for its base model or for *",
    "no_cached_count": "its engine gave no count of cached tokens",
}

# The values of the columns that were asked for, the model, and whether the counts are estimates.
Line = tuple[tuple[str, ...], str, bool]


class Unpriced(Struct):
    model: str
    reason: str
    why: str
    requests: int


class BillRow(Struct):
    # By column.
    names: dict[str, str]
    estimated: bool
    figures: Figures


class Bill(Struct, kw_only=True):
    scope: Literal["bill"] = "bill"
    columns: list[str]
    rows: list[BillRow]
    unpriced: list[Unpriced]
    silent_replicas: list[str] = []
    # What it is known to lack, in sentences.
    gaps: list[str] = []


class Lines(Struct):
    """A bill's sums, which add up over days and replicas."""

    by: Sequence[By]
    sums: dict[Line, Tally] = {}

    def count(self, at: float, account: Account, tally: Tally) -> None:
        names = tuple(_day(at) if by == "day" else getattr(account, COLUMNS[by]) for by in self.by)
        self.add((names, account.model, account.estimated), tally)

    def add(self, line: Line, tally: Tally) -> None:
        (self.sums.get(line) or self.sums.setdefault(line, Tally())).add(tally)

    def bill(self, has_prices: bool) -> Bill:
        columns = [COLUMNS[by] for by in self.by]
        groups: dict[tuple[tuple[str, ...], bool], list[Tally]] = {}
        models: dict[str, list[Tally]] = {}
        for (names, model, estimated), tally in self.sums.items():
            groups.setdefault((names, estimated), []).append(tally)
            models.setdefault(model, []).append(tally)
        rows = [
            BillRow(dict(zip(columns, names, strict=True)), estimated, figures(Tally.sum(tallies)))
            for (names, estimated), tallies in sorted(groups.items())
        ]
        by_model = {model: Tally.sum(tallies) for model, tallies in models.items()}
        return Bill(columns=columns, rows=rows, unpriced=unpriced(by_model, has_prices))


def unpriced(models: Mapping[str, Tally], has_prices: bool) -> list[Unpriced]:
    """Where there are no prices at all, nothing stands out for lacking one."""
    if not has_prices and not any(tally.money for tally in models.values()):
        return []
    return [
        Unpriced(model, reason, WHY_UNPRICED[reason], requests)
        for model, tally in sorted(models.items())
        for reason, requests in _reasons(tally)
        if requests
    ]


def _reasons(tally: Tally) -> Iterable[tuple[str, int]]:
    return ("no_price", tally.unpriced_requests), ("no_cached_count", tally.uncounted_requests)


def _day(at: float) -> str:
    return datetime.fromtimestamp(at - at % DAY, UTC).date().isoformat()
