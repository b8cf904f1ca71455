"""`kvhome sessions`."""

import sys
from collections.abc import Sequence
from urllib.parse import quote

import msgspec

from kvhome.admin.client import LOCAL, Admin
from kvhome.cli.tables import Page, amount, number, percent, seconds
from kvhome.insight.views import Report, SessionRow, SessionView, TurnView


async def sessions(id: str | None = None, /, *, admin: Admin = LOCAL, json: bool = False) -> None:
    """List the sessions that re-read the most tokens, or show one turn by turn.

    Example: `kvhome sessions 3f9c2a71d04be586`

    Parameters
    ----------
    id
        From the `x-kvhome-session` reply header, or the id that the client sent.
    json
        Print JSON instead of tables.
    """
    if id is not None:
        path = f"session?id={quote(id, safe='', errors='surrogateescape')}"
        session = await admin.call("GET", path, SessionView)
        return print_json(session) if json else _print_session(session)
    report = await admin.call("GET", "report", Report)
    if json:
        return print_json({"sessions": report.sessions, "silent_replicas": report.silent_replicas})
    page = Page()
    print_sessions(page, report.sessions)
    return page.silent(report.silent_replicas)


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def print_sessions(page: Page, rows: Sequence[SessionRow]) -> None:
    if not rows:
        return page.line("No sessions yet.")
    columns = ["session", "client", ">turns", ">hit rate", ">breaks", ">re-read", "main cause"]
    return page.table(columns, map(_session_row, rows))


def _session_row(row: SessionRow) -> list[str]:
    figures, cause = row.figures, row.causes[0] if row.causes else ""
    served = number(figures.turns), percent(figures.hit_rate)
    return [
        row.session,
        row.client,
        *served,
        number(figures.breaks),
        number(figures.reread_tokens),
        cause,
    ]


def _print_session(session: SessionView) -> None:
    page = Page()
    page.line(f"Session {session.session}: figures of this session alone", "bold")
    labels = {
        "Client": session.client,
        "Model": session.model,
        "Tenant": session.tenant,
        "Parent": session.parent,
    }
    page.figures(session.figures, *((name, text) for name, text in labels.items() if text))
    page.line()
    # Turns of a long session that are no longer kept still count.
    turns = list(enumerate(session.turns, session.figures.turns - len(session.turns) + 1))
    extras = ["waited"] * any(turn.wait_reason for turn in session.turns)
    extras += [">cost"] * bool(session.figures.money) + [">joules"] * bool(session.figures.joules)
    page.table(
        [">turn", "kind", "node", ">prompt", ">hit rate", ">re-read", ">first token", *extras],
        (_turn_row(count, turn, extras) for count, turn in turns),
    )
    for count, turn in turns:
        if turn.causes:
            page.heading(f"Turn {count}: {turn.story}")
            if turn.differs_in:
                where = f"{turn.differs_in}, near token {number(turn.differs_at_token)}"
                page.line(f"The prompt first differs in: {where}", indent=2)
            page.line(turn.fix, indent=2)
    page.silent(session.silent_replicas)


def _turn_row(count: int, turn: TurnView, extras: Sequence[str]) -> Sequence[str]:
    kind = turn.outcome or "failed" if turn.failed or turn.outcome == "cancelled" else turn.kind
    optional = {
        "waited": f"{seconds(turn.wait_seconds)} ({turn.wait_reason})" if turn.wait_reason else "",
        ">cost": amount(turn.money.cost, turn.currency) if turn.money and turn.currency else "",
        ">joules": "" if turn.joules is None else f"{turn.joules:,.0f}",
    }
    return [
        *(str(count), f"{kind}: {', '.join(turn.causes)}" if turn.causes else kind, turn.node),
        *(number(turn.prompt_tokens), percent(turn.hit_rate), number(turn.reread_tokens)),
        seconds(turn.first_token_seconds),
        *(optional[name] for name in extras),
    ]
