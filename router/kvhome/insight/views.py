"""The fleet's report, which the admin API answers, the dashboard draws and the terminal prints."""

from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

from kvhome.insight.accounts import client_name
from kvhome.insight.advice import ADVICE, REPAIR_ADVICE
from kvhome.insight.bill import Unpriced, unpriced
from kvhome.insight.figures import Figures, Share, figures, share
from kvhome.insight.record import Cause
from kvhome.insight.session_totals import SessionTotals
from kvhome.insight.session_views import SessionRow, session_row
from kvhome.insight.tally import Tally, add_counts, percentiles
from kvhome.insight.totals import DEPTHS, NO_NODE, NodeSums, Rereads, Totals
from kvhome.prompt.rewrites import Rewrite

# A page has no use for more. A bill lists them all.
LISTED_NAMES = 200


class Times(Struct):
    p50: float | None
    p95: float | None
    p99: float | None


class NodeRow(Struct):
    node: str
    figures: Figures
    first_token_seconds: Times
    failed_attempts: int
    # Prompts that it computed for other nodes.
    prefills: int


class ClientRow(Struct):
    client: str
    figures: Figures


class TenantRow(Struct):
    tenant: str
    figures: Figures


class ModelRow(Struct):
    model: str
    figures: Figures


class CauseRow(Struct):
    cause: Cause
    title: str
    side: str
    fix: str
    turns: int
    reread_tokens: int
    reread_share: Share | None
    reread_tokens_by_depth: dict[str, int]


class RepairRow(Struct):
    """What a rewrite that was off would have saved."""

    rewrite: Rewrite
    fix: str
    turns: int
    saved_tokens: int
    # By currency.
    saved_money: dict[str, float]


class Report(Struct, kw_only=True):
    scope: Literal["fleet"] = "fleet"
    since: float | None
    # Replicas that did not answer. Their turns are missing.
    silent_replicas: list[str] = []
    # What it is known to lack, in sentences.
    gaps: list[str] = []
    figures: Figures
    first_token_seconds: Times
    causes: list[CauseRow]
    repairs: list[RepairRow] = []
    unpriced: list[Unpriced] = []
    tenants: list[TenantRow] = []
    models: list[ModelRow] = []
    clients: list[ClientRow]
    nodes: list[NodeRow]
    sessions: list[SessionRow]


def report(totals: Totals, sessions: Iterable[SessionTotals], has_prices: bool) -> Report:
    whole, models = totals.whole(), totals.by(lambda account: account.model)
    causes = [_cause_row(cause, lost, whole.all) for cause, lost in whole.causes.items()]
    repairs = [_repair_row(rewrite, lost) for rewrite, lost in whole.repairs.items()]
    clients = [ClientRow(name, figures(tally)) for name, tally in totals.by(client_name).items()]
    first_tokens: dict[int, int] = {}
    for node in totals.nodes.values():
        add_counts(first_tokens, node.first_tokens)
    return Report(
        since=totals.since,
        figures=figures(whole.all),
        first_token_seconds=_times(first_tokens),
        causes=sorted(causes, key=lambda row: (-row.reread_tokens, -row.turns)),
        repairs=sorted(repairs, key=lambda row: -row.saved_tokens),
        unpriced=unpriced(models, has_prices),
        tenants=[TenantRow(*each) for each in _largest(totals.by(lambda account: account.tenant))],
        models=[ModelRow(*each) for each in _largest(models)],
        clients=sorted(clients, key=lambda row: (-row.figures.reread_tokens, -row.figures.turns)),
        nodes=[_node_row(*each) for each in sorted(totals.nodes.items()) if each[0] != NO_NODE],
        sessions=[session_row(session) for session in sessions],
    )


def _largest(groups: Mapping[str, Tally]) -> list[tuple[str, Figures]]:
    names = sorted(groups, key=lambda name: (-groups[name].cost, -groups[name].prompt_tokens, name))
    return [(name, figures(groups[name])) for name in names[:LISTED_NAMES]]


def _node_row(name: str, node: NodeSums) -> NodeRow:
    times = _times(node.first_tokens)
    return NodeRow(name, figures(node.all), times, node.failed_attempts, node.prefills)


def _cause_row(cause: Cause, lost: Rereads, all: Tally) -> CauseRow:
    title, side, _, fix = ADVICE[cause]
    part = share(lost.reread_tokens, all.reread_tokens)
    by_depth = dict(zip(DEPTHS, lost.reread_tokens_by_depth, strict=True))
    return CauseRow(cause, title, side, fix, lost.turns, lost.reread_tokens, part, by_depth)


def _repair_row(rewrite: Rewrite, lost: Rereads) -> RepairRow:
    money = {currency: each.breaks for currency, each in lost.money.items()}
    return RepairRow(rewrite, REPAIR_ADVICE[rewrite], lost.turns, lost.reread_tokens, money)


def _times(buckets: Mapping[int, int]) -> Times:
    return Times(*percentiles(buckets, (0.5, 0.95, 0.99)))
