"""Turns summed by node, client, cause, depth and session."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec import Struct, field

from kvhome.insight.record import Cause, TurnRecord
from kvhome.insight.tally import Tally, bucket_of

# How deep in its session a turn is, by the last turn of each band but the final one.
DEPTH_LIMITS = (5, 20, 100)
DEPTHS = ("1-5", "6-20", "21-100", "101+")

K = TypeVar("K")


class Rereads(Struct):
    turns: int = 0
    reread_tokens: int = 0
    reread_tokens_by_depth: list[int] = field(default_factory=lambda: [0] * len(DEPTHS))

    def add(self, other: "Rereads") -> None:
        self.turns += other.turns
        self.reread_tokens += other.reread_tokens
        for depth, tokens in enumerate(other.reread_tokens_by_depth):
            self.reread_tokens_by_depth[depth] += tokens


class Totals(Struct, kw_only=True):
    since: float | None = None
    all: Tally = field(default_factory=Tally)
    nodes: dict[str, Tally] = {}
    clients: dict[str, Tally] = {}
    causes: dict[Cause, Rereads] = {}
    # By node, then by `bucket_of`.
    first_tokens: dict[str, dict[int, int]] = {}

    def count(self, turn: TurnRecord, tally: Tally, client: str) -> None:
        self.since = min(turn.started_at, self.since or turn.started_at)
        self.all.add(tally)
        _add_tallies(self.nodes, {turn.node: tally})
        _add_tallies(self.clients, {client: tally})
        depth = bisect_left(DEPTH_LIMITS, turn.turn)
        for cause, tokens in reread_by_cause(turn).items():
            lost = Rereads(1, tokens)
            lost.reread_tokens_by_depth[depth] = tokens
            self.causes.setdefault(cause, Rereads()).add(lost)
        if turn.first_token_seconds is not None:
            buckets = self.first_tokens.setdefault(turn.node, {})
            _add_counts(buckets, {bucket_of(turn.first_token_seconds): 1})

    def add(self, other: "Totals") -> None:
        self.since = min(filter(None, (self.since, other.since)), default=None)
        self.all.add(other.all)
        _add_tallies(self.nodes, other.nodes)
        _add_tallies(self.clients, other.clients)
        for cause, lost in other.causes.items():
            self.causes.setdefault(cause, Rereads()).add(lost)
        for node, buckets in other.first_tokens.items():
            _add_counts(self.first_tokens.setdefault(node, {}), buckets)

    def forget(self, node: str) -> None:
        """Its turns stay in the fleet's sums."""
        self.nodes.pop(node, None)
        _add_counts(self.first_tokens.setdefault("", {}), self.first_tokens.pop(node, {}))


class SessionTotals(Struct, kw_only=True):
    session: str
    last_at: float = 0.0
    # Of its last turn.
    client: str = ""
    tenant: str = ""
    model: str = ""
    node: str = ""
    parent: str | None = None
    all: Tally = field(default_factory=Tally)
    reread_tokens_by_cause: dict[Cause, int] = {}

    @classmethod
    def of(cls, turn: TurnRecord, tally: Tally) -> "SessionTotals":
        return cls(
            session=turn.session,
            last_at=turn.started_at,
            client=client_name(turn),
            tenant=turn.tenant,
            model=turn.model,
            node=turn.node,
            parent=turn.parent,
            all=tally,
            reread_tokens_by_cause=reread_by_cause(turn),
        )

    def add(self, other: "SessionTotals") -> None:
        if other.last_at >= self.last_at:
            self.last_at, self.client, self.tenant = other.last_at, other.client, other.tenant
            self.model, self.node = other.model, other.node
        self.parent = self.parent or other.parent
        self.all.add(other.all)
        _add_counts(self.reread_tokens_by_cause, other.reread_tokens_by_cause)

    @property
    def rank(self) -> tuple[int, int, float]:
        return self.all.reread_tokens, self.all.breaks, self.last_at


def by_session(parts: Iterable[SessionTotals]) -> list[SessionTotals]:
    """One for each session, those that re-read the most first."""
    merged: dict[str, SessionTotals] = {}
    for part in parts:
        merged.setdefault(part.session, SessionTotals(session=part.session)).add(part)
    return sorted(merged.values(), key=lambda each: each.rank, reverse=True)


def client_name(turn: TurnRecord) -> str:
    return f"{turn.client} {turn.client_version}".strip()


def reread_by_cause(turn: TurnRecord) -> dict[Cause, int]:
    """Several causes share a turn's tokens equally, so that the causes add up to the total."""
    each, rest = divmod(turn.reread_tokens or 0, max(1, len(turn.causes)))
    return {cause: each + (index < rest) for index, cause in enumerate(turn.causes)}


def _add_tallies(into: dict[str, Tally], tallies: Mapping[str, Tally]) -> None:
    for name, tally in tallies.items():
        if name not in into:
            into[name] = Tally()
        into[name].add(tally)


def _add_counts(into: dict[K, int], counts: Mapping[K, int]) -> None:
    for key, count in counts.items():
        into[key] = into.get(key, 0) + count
