"""Requests summed by account and by node. A report is read from these two tables."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec import Struct, field

from kvhome.insight.accounts import Account, AccountKey
from kvhome.insight.record import Cause, Money, TurnRecord
from kvhome.insight.tally import Tally, add_counts, add_money, count_seconds
from kvhome.prompt.rewrites import Rewrite
from kvhome.scheduling.attempt import Outcome

# How deep in its session a turn is, by the last turn of each band but the final one.
DEPTH_LIMITS = (5, 20, 100)
DEPTHS = ("1-5", "6-20", "21-100", "101+")
# The ends of an attempt that are the node's doing.
NODE_FAULTS = frozenset((Outcome.REFUSED, Outcome.FAILED, Outcome.CUT))
# Has the first-token times of nodes that have been forgotten.
NO_NODE = ""

K = TypeVar("K")


class Rereads(Struct, array_like=True, gc=False):
    """What one cause cost, or what one rewrite would have saved."""

    turns: int = 0
    reread_tokens: int = 0
    reread_tokens_by_depth: list[int] = field(default_factory=lambda: [0] * len(DEPTHS))
    # Only `breaks` is set.
    money: dict[str, Money] = {}

    def add(self, other: "Rereads") -> None:
        self.turns += other.turns
        self.reread_tokens += other.reread_tokens
        for depth, tokens in enumerate(other.reread_tokens_by_depth):
            self.reread_tokens_by_depth[depth] += tokens
        add_money(self.money, other.money)


class AccountSums(Struct, array_like=True, gc=False):
    all: Tally = field(default_factory=Tally)
    causes: dict[Cause, Rereads] = {}
    repairs: dict[Rewrite, Rereads] = {}

    def add(self, other: "AccountSums") -> None:
        self.all.add(other.all)
        _add_rereads(self.causes, other.causes)
        _add_rereads(self.repairs, other.repairs)


class NodeSums(Struct, array_like=True, gc=False):
    all: Tally = field(default_factory=Tally)
    first_tokens: dict[int, int] = {}
    # These include attempts of requests that another node then served.
    failed_attempts: int = 0
    prefills: int = 0

    def add(self, other: "NodeSums") -> None:
        self.all.add(other.all)
        add_counts(self.first_tokens, other.first_tokens)
        self.failed_attempts += other.failed_attempts
        self.prefills += other.prefills


class Totals(Struct, array_like=True):
    # When its first request started.
    since: float | None = None
    accounts: dict[Account, AccountSums] = {}
    nodes: dict[str, NodeSums] = {}

    def count(self, turn: TurnRecord, account: AccountKey) -> None:
        if self.since is None or turn.started_at < self.since:
            self.since = turn.started_at
        sums = self.accounts.get(account) or self._account(Account(*account))  # type: ignore[call-overload]
        sums.all.count(turn)
        if turn.causes:
            _count_rereads(sums.causes, turn.causes, turn)
        if turn.repairs:
            _count_rereads(sums.repairs, turn.repairs, turn)

        node = self.nodes.get(turn.node) or self._node(turn.node)
        node.all.count(turn)
        if turn.first_token_seconds is not None and turn.session:
            count_seconds(node.first_tokens, turn.first_token_seconds)
        if turn.failed and turn.outcome in NODE_FAULTS:
            node.failed_attempts += 1
        for attempt in turn.earlier_attempts:
            self._node(attempt.node).failed_attempts += attempt.outcome in NODE_FAULTS
        if turn.prefill_node:
            self._node(turn.prefill_node).prefills += 1

    def add(self, other: "Totals") -> None:
        self.since = min((at for at in (self.since, other.since) if at is not None), default=None)
        for account, sums in other.accounts.items():
            self._account(account).add(sums)
        for name, node in other.nodes.items():
            self._node(name).add(node)

    def by(self, name_of: Callable[[Account], K]) -> dict[K, Tally]:
        groups: dict[K, Tally] = {}
        for account, sums in self.accounts.items():
            name = name_of(account)
            (groups.get(name) or groups.setdefault(name, Tally())).add(sums.all)
        return groups

    def whole(self) -> AccountSums:
        whole = AccountSums()
        for sums in self.accounts.values():
            whole.add(sums)
        return whole

    def forget(self, node: str) -> None:
        """Its turns stay in the fleet's sums."""
        if gone := self.nodes.pop(node, None):
            add_counts(self._node(NO_NODE).first_tokens, gone.first_tokens)

    def _account(self, account: Account) -> AccountSums:
        return self.accounts.get(account) or self.accounts.setdefault(account, AccountSums())

    def _node(self, name: str) -> NodeSums:
        return self.nodes.get(name) or self.nodes.setdefault(name, NodeSums())


def shares_of_reread(turn: TurnRecord, among: Sequence[K]) -> dict[K, int]:
    """Causes, or rewrites, share a turn's tokens equally, so that they add up to the total."""
    each, rest = divmod(turn.reread_tokens or 0, max(1, len(among)))
    return {name: each + (index < rest) for index, name in enumerate(among)}


def _count_rereads(into: dict[K, Rereads], names: Sequence[K], turn: TurnRecord) -> None:
    depth = bisect_left(DEPTH_LIMITS, turn.turn)
    for name, tokens in shares_of_reread(turn, names).items():
        lost = into.get(name) or into.setdefault(name, Rereads())
        lost.turns += 1
        lost.reread_tokens += tokens
        lost.reread_tokens_by_depth[depth] += tokens
        if turn.money and turn.currency:
            add_money(lost.money, {turn.currency: Money(breaks=turn.money.breaks / len(names))})


def _add_rereads(into: dict[K, Rereads], more: dict[K, Rereads]) -> None:
    for name, lost in more.items():
        (into.get(name) or into.setdefault(name, Rereads())).add(lost)
