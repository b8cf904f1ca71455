"""`kvhome report`."""

import os
import sys
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter
from msgspec.structs import astuple

from kvhome.admin.client import LOCAL, Admin
from kvhome.admin.price_file import load_prices
from kvhome.cli.sessions import print_json, print_sessions
from kvhome.cli.tables import Page, counted, number, percent, seconds
from kvhome.errors import UserError
from kvhome.insight import views
from kvhome.insight.names import printable
from kvhome.insight.record import READABLE_VERSIONS, TurnRecord
from kvhome.insight.tally import Tally
from kvhome.insight.totals import DEPTHS, SessionTotals, Totals, by_session, client_name
from kvhome.plumbing.json_file import read_records

PRINTED_SESSIONS = 10
NAMED_MODELS = 5
# The year 3000. A time in milliseconds is far beyond it.
LATEST_SECONDS = 32_503_680_000
# No true count, time or cost comes near this, and sums of such numbers cannot overflow.
LARGEST_NUMBER = 1e30


class _Versioned(msgspec.Struct):
    version: int


async def report(
    *files: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    prices: Path | None = None,
    admin: Admin = LOCAL,
    json: bool = False,
) -> None:
    """Sum up hit rate, breaks and their causes, from the running replicas or from turn logs.

    Example: `kvhome report turns.jsonl`

    Parameters
    ----------
    files
        Written by `kvhome serve --turn-log`, gzipped or not.
    prices
        A file of prices for the turn logs, in place of those that they were written with.
    json
        Print JSON instead of tables.
    """
    if files:
        once = {os.path.realpath(file): file for file in files}.values()  # patterns may overlap
        turns: Iterable[TurnRecord] = (turn for file in once for turn in _read(file))
        whole = _sum(_priced(turns, prices) if prices else turns)
    elif prices:
        raise UserError("--prices is for turn logs; a running router takes `kvhome serve --prices`")
    else:
        whole = await admin.call("GET", "report", views.Report)
    return print_json(whole) if json else _print(whole)


def _read(path: Path) -> Iterator[TurnRecord]:
    """A crash leaves a line cut short: the last, or one in the middle after a restart."""
    cut: list[int] = []
    for count, where, _, written in read_records(path, "a turn record", cut):
        text = written.encode(errors="replace")
        try:
            version = msgspec.json.decode(text, type=_Versioned, strict=False).version
            if version not in READABLE_VERSIONS:
                raise UserError(f"{path}, line {count}: this kvhome cannot read version {version}")
            yield _plausible(msgspec.json.decode(text, type=TurnRecord, strict=False))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{where}: not a turn record: {printable(str(error))}") from None
    if cut:
        note = f"left out {counted(len(cut), 'line')} cut short, from line {cut[0]}"
        print(f"kvhome: {path}: {note}", file=sys.stderr)


def _priced(turns: Iterable[TurnRecord], path: Path) -> Iterator[TurnRecord]:
    prices, unpriced = load_prices(path), set()
    for turn in turns:
        if turn.prompt_tokens and prices.rate(turn.model, turn.started_at) is None:
            unpriced.add(turn.model)
        yield prices.priced(turn)
    if unpriced:
        models = printable(", ".join(sorted(unpriced)[:NAMED_MODELS]))
        print(f"kvhome: {path} has no price for {models}", file=sys.stderr)


def _plausible(turn: TurnRecord) -> TurnRecord:
    if not 0 <= turn.started_at < LATEST_SECONDS:
        raise ValueError("`started_at` is not a time in seconds since 1970")
    for value in (*astuple(turn), *(astuple(turn.money) if turn.money else ())):
        if isinstance(value, int | float) and not abs(value) < LARGEST_NUMBER:
            raise ValueError("one of its numbers is too large, or is NaN")
    return turn


def _sum(turns: Iterable[TurnRecord]) -> views.Report:
    totals = Totals()

    def counting() -> Iterator[SessionTotals]:
        for turn in turns:
            tally = Tally.of(turn)
            totals.count(turn, tally, client_name(turn))
            yield SessionTotals.of(turn, tally)

    return views.report(totals, by_session(counting())[: views.RANKED_SESSIONS])


def _print(report: views.Report) -> None:
    page, times = Page(), report.first_token_seconds
    if report.since is None:
        page.line("No turns yet.")
        return page.silent(report.silent_replicas)
    since = datetime.fromtimestamp(report.since, UTC)
    page.line(f"The whole fleet, since {since:%Y-%m-%d %H:%M} UTC", "bold")
    spread = f"p50 {seconds(times.p50)}, p95 {seconds(times.p95)}, p99 {seconds(times.p99)}"
    page.figures(report.figures, *([("First token", spread)] if times.p50 else []))

    if report.causes:
        page.heading("Re-read tokens by cause, and by turn of the session")
        page.table(
            ["cause", ">turns", ">re-read", ">share", *(f">{depth}" for depth in DEPTHS)],
            (
                (
                    *(
                        row.cause,
                        number(row.turns),
                        number(row.reread_tokens),
                        percent(row.reread_share),
                    ),
                    *map(number, row.reread_tokens_by_depth.values()),
                )
                for row in report.causes
            ),
        )
        page.line(f"Start with {report.causes[0].cause}: {report.causes[0].fix}")
    page.heading("Clients")
    page.table(
        ["client", ">turns", ">uncached", ">breaks in 100", ">no session id"],
        (
            (
                *(row.client, number(row.figures.turns), percent(row.figures.uncached_share)),
                f"{row.figures.breaks_in_100_turns:.1f}",
                percent(row.figures.without_session_id_share),
            )
            for row in report.clients
        ),
    )
    page.heading("Nodes")
    page.table(
        ["node", ">turns", ">hit rate", ">first token p50", ">p95"],
        (
            (
                *(row.node, number(row.figures.turns), percent(row.figures.hit_rate)),
                *(seconds(row.first_token_seconds.p50), seconds(row.first_token_seconds.p95)),
            )
            for row in report.nodes
        ),
    )
    page.heading("Sessions that re-read the most")
    print_sessions(page, report.sessions[:PRINTED_SESSIONS])
    return page.silent(report.silent_replicas)
