"""What the admin API answers, the dashboard draws and the terminal prints."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from kvhome.insight.advice import ADVICE, fix, story
from kvhome.insight.figures import Figures, Share, figures, share
from kvhome.insight.record import Cause, TurnRecord
from kvhome.insight.tally import Tally, percentile
from kvhome.insight.totals import DEPTHS, Rereads, SessionTotals, Totals

RANKED_SESSIONS = 50


class Times(Struct):
    p50: float | None
    p95: float | None
    p99: float | None


class NodeRow(Struct):
    node: str
    figures: Figures
    first_token_seconds: Times


class ClientRow(Struct):
    client: str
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


class SessionRow(Struct):
    session: str
    parent: str | None
    client: str
    tenant: str
    model: str
    node: str
    last_at: float
    figures: Figures
    # The costliest first.
    causes: list[Cause]


class Report(Struct, kw_only=True):
    scope: Literal["fleet"] = "fleet"
    since: float | None
    # Replicas that did not answer. Their turns are missing.
    silent_replicas: list[str]
    figures: Figures
    first_token_seconds: Times
    causes: list[CauseRow]
    clients: list[ClientRow]
    nodes: list[NodeRow]
    sessions: list[SessionRow]


class TurnView(TurnRecord, frozen=True, kw_only=True):
    hit_rate: Share | None
    # Empty unless it has causes.
    title: str
    story: str
    fix: str


class SessionView(SessionRow, kw_only=True):
    scope: Literal["session"] = "session"
    silent_replicas: list[str]
    turns: list[TurnView]


def report(totals: Totals, sessions: Iterable[SessionTotals], silent: Sequence[str] = ()) -> Report:
    causes = [_cause_row(cause, lost, totals.all) for cause, lost in totals.causes.items()]
    clients = [ClientRow(name, figures(tally)) for name, tally in totals.clients.items()]
    return Report(
        since=totals.since,
        silent_replicas=list(silent),
        figures=figures(totals.all),
        first_token_seconds=_times(list(totals.first_tokens.values())),
        causes=sorted(causes, key=lambda row: (-row.reread_tokens, -row.turns)),
        clients=sorted(clients, key=lambda row: (-row.figures.reread_tokens, -row.figures.turns)),
        nodes=[
            NodeRow(name, figures(tally), _times([totals.first_tokens.get(name, {})]))
            for name, tally in sorted(totals.nodes.items())
        ],
        sessions=[_session_row(session) for session in sessions],
    )


def session_view(
    session: SessionTotals, turns: Iterable[TurnRecord], silent: Sequence[str] = ()
) -> SessionView:
    in_order = sorted(turns, key=lambda turn: turn.started_at)
    return SessionView(
        **asdict(_session_row(session)),
        silent_replicas=list(silent),
        turns=[_turn_view(turn) for turn in in_order],
    )


def _turn_view(turn: TurnRecord) -> TurnView:
    return TurnView(
        **asdict(turn),
        hit_rate=figures(Tally.of(turn)).hit_rate,
        title=", ".join(ADVICE[cause].title for cause in turn.causes).capitalize(),
        story=story(turn),
        fix=fix(turn.causes, turn.repairs),
    )


def _session_row(totals: SessionTotals) -> SessionRow:
    lost = totals.reread_tokens_by_cause
    labels = totals.session, totals.parent, totals.client, totals.tenant, totals.model, totals.node
    causes = sorted(lost, key=lambda cause: -lost[cause])
    return SessionRow(*labels, totals.last_at, figures(totals.all), causes)


def _cause_row(cause: Cause, lost: Rereads, all: Tally) -> CauseRow:
    title, side, _, fix = ADVICE[cause]
    part = share(lost.reread_tokens, all.reread_tokens)
    by_depth = dict(zip(DEPTHS, lost.reread_tokens_by_depth, strict=True))
    return CauseRow(cause, title, side, fix, lost.turns, lost.reread_tokens, part, by_depth)


def _times(histograms: Sequence[Mapping[int, int]]) -> Times:
    return Times(*(percentile(histograms, share) for share in (0.5, 0.95, 0.99)))
