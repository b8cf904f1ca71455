"""Turns summed by session, and the orders that sessions are ranked in."""

from collections.abc import Callable, Iterable
from typing import Literal

from msgspec import Struct, field

from kvhome.insight.record import Cause, TurnRecord
from kvhome.insight.tally import Tally, add_counts
from kvhome.insight.totals import shares_of_reread

Rank = Literal["reread", "cost", "recent"]
RANKED_SESSIONS = 50


class SessionTotals(Struct, array_like=True, gc=False):
    session: str
    # When its first and its last turn started.
    first_at: float
    last_at: float = 0.0
    # Of its last turn.
    client: str = ""
    client_version: str = ""
    tenant: str = ""
    model: str = ""
    node: str = ""
    parent: str | None = None
    all: Tally = field(default_factory=Tally)
    reread_tokens_by_cause: dict[Cause, int] = {}

    def count(self, turn: TurnRecord) -> None:
        self._note(turn, turn.started_at, turn.started_at)
        self.all.count(turn)
        if turn.causes:
            add_counts(self.reread_tokens_by_cause, shares_of_reread(turn, turn.causes))

    def add(self, other: "SessionTotals") -> None:
        self._note(other, other.first_at, other.last_at)
        self.all.add(other.all)
        add_counts(self.reread_tokens_by_cause, other.reread_tokens_by_cause)

    def overlaps(self, since: float, until: float) -> bool:
        return since <= self.last_at and self.first_at < until

    def _note(self, more: "TurnRecord | SessionTotals", first_at: float, last_at: float) -> None:
        if first_at < self.first_at:
            self.first_at = first_at
        if last_at >= self.last_at:
            self.last_at, self.tenant, self.model = last_at, more.tenant, more.model
            self.client, self.client_version = more.client, more.client_version
            self.node = more.node
        if more.parent and not self.parent:
            self.parent = more.parent


RANKS: dict[Rank, Callable[[SessionTotals], tuple[float, ...]]] = {
    "reread": lambda each: (each.all.reread_tokens, each.all.breaks, each.last_at),
    # With no prices, the tokens that were computed stand in for the cost.
    "cost": lambda each: (each.all.cost, each.all.prompt_tokens - each.all.cache_read_tokens),
    "recent": lambda each: (each.last_at,),
}


def count_in(sessions: dict[str, SessionTotals], turn: TurnRecord) -> None:
    if (totals := sessions.get(turn.session)) is None:
        totals = sessions[turn.session] = SessionTotals(turn.session, turn.started_at)
    totals.count(turn)


def by_session(parts: Iterable[SessionTotals], rank: Rank = "reread") -> list[SessionTotals]:
    """One for each session, in order of rank."""
    merged: dict[str, SessionTotals] = {}
    for part in parts:
        merged.setdefault(part.session, SessionTotals(part.session, part.first_at)).add(part)
    return sorted(merged.values(), key=RANKS[rank], reverse=True)
