"""`kvhome explain`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from kvhome.cli.request_file import read_requests
from kvhome.cli.tables import Page, counted
from kvhome.errors import UserError
from kvhome.insight.advice import fix, what_happened
from kvhome.insight.hindsight import Explained
from kvhome.insight.record import Kind
from kvhome.insight.request_log import explain_log


def explain(
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    session_header: tuple[str, ...] = (),
    fail_on_break: bool = False,
    json: bool = False,
) -> None:
    """Find what breaks the cache in a log of an agent's requests. Needs no router and no engine.

    Example: `kvhome explain requests.jsonl --fail-on-break`

    Parameters
    ----------
    file
        JSON Lines, gzipped or not, or `-` for standard input. A line is a request body, or
        `{"path": ..., "headers": ..., "body": ...}`.
    session_header
        A header of your own that holds the session id.
    fail_on_break
        Exit with status 1 if any request is a break.
    json
        Print a line of JSON for each request.
    """
    requests = explain_log(read_requests(file), (name.lower() for name in session_header))
    if not requests:
        raise UserError(f"{file} holds no requests")
    breaks = [each for each in requests if each.kind is Kind.BREAK]
    if json:
        sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(requests))
    else:
        _print(requests, breaks)
    if fail_on_break and breaks:
        sys.exit(1)


def _row(each: Explained) -> list[str]:
    where = str(each.line), each.session, each.kind, str(each.follows_line or "")
    reread = f"{each.reread_tokens:,}" if each.causes else ""
    return [*where, f"{each.prompt_tokens:,}", reread, ", ".join(each.causes)]


def _print(requests: Sequence[Explained], breaks: Sequence[Explained]) -> None:
    page = Page()
    sessions = {each.session for each in requests}
    columns = [">line", ">session", "kind", ">follows", ">tokens", ">re-read", "causes"]
    page.table(columns, map(_row, requests))
    for each in breaks:
        page.heading(f"Line {each.line}: {what_happened(each.causes, each.tool_changes)}")
        if difference := each.difference:
            where = f"{difference.place}, near token {each.differs_at_token:,}"
            page.line(f"It first differs from line {each.follows_line} in: {where}", indent=2)
            page.line(f"- {difference.same}{difference.before}", "red", indent=4)
            page.line(f"+ {difference.same}{difference.after}", "green", indent=4)
        page.line(fix(each.causes), indent=2)
    summary = f"{counted(len(requests), 'request')} in {counted(len(sessions), 'session')}"
    reread = sum(each.reread_tokens for each in breaks)
    cost = f", which re-read about {reread:,} tokens" if breaks else ""
    page.heading(f"{summary}: {counted(len(breaks), 'break')}{cost}.")
    page.line("Tokens are estimated from bytes. A model's template may ignore a change.", "dim")
