"""Adds many rows to a table with one statement.

The rows travel as one JSON parameter. A driver would take the interpreter's lock from the event
loop once for each row, and PostgreSQL's takes more CPU for a row than all else that records it.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import Any

import msgspec
from sqlalchemy import Column, Connection, Table
from sqlalchemy.dialects import postgresql

from kvhome.history.tables import Merge

ROWS_AT_A_TIME = 5000
ESCAPE = re.compile(r"\\(u0000|.)")


def add_rows(
    connection: Connection, table: Table, rows: Iterable[Sequence[object]], subtract: bool = False
) -> None:
    """A row has a value for each column but a serial id. Rows under one key are merged."""
    rest = iter(rows)
    while some := list(islice(rest, ROWS_AT_A_TIME)):
        statement = _statement(connection.dialect.name, table, subtract)
        connection.exec_driver_sql(statement, (_without_nul(msgspec.json.encode(some).decode()),))


def _without_nul(rows: str) -> str:
    """PostgreSQL refuses that character, and SQLite ends a text at it. So it is spelled out."""
    if "\\u0000" not in rows:
        return rows
    return ESCAPE.sub(lambda found: r"\\x00" if found[0] == "\\u0000" else found[0], rows)


@cache
def _statement(dialect: str, table: Table, subtract: bool) -> str:
    columns = [column for column in table.columns if column is not table.autoincrement_column]
    if dialect == "sqlite":
        values = [f"json_extract(value, '$[{index}]')" for index in range(len(columns))]
        # The WHERE keeps SQLite from reading the ON of ON CONFLICT as that of a join.
        source = "json_each(?) WHERE true"
    else:
        types = [column.type.compile(postgresql.dialect()) for column in columns]  # type: ignore[no-untyped-call]
        values = [f"CAST(value ->> {index} AS {type})" for index, type in enumerate(types)]
        source = "jsonb_array_elements(CAST(%s AS jsonb))"
    names = ", ".join(column.name for column in columns)
    statement = f"INSERT INTO {table.name} ({names}) SELECT {', '.join(values)} FROM {source}"
    merged = [column for column in columns if column.info.get("merge")]
    if not merged:
        return statement
    key = ", ".join(column.name for column in table.primary_key)
    changes = ", ".join(f"{column.name} = {_merged(column, subtract)}" for column in merged)
    return f"{statement} ON CONFLICT ({key}) DO UPDATE SET {changes}"


def _merged(column: Column[Any], subtract: bool) -> str:
    table = column.table.name
    old, new = f"{table}.{column.name}", f"excluded.{column.name}"
    return {
        Merge.SUM: f"{old} - {new}" if subtract else f"{old} + {new}",
        Merge.LEAST: f"CASE WHEN {new} < {old} THEN {new} ELSE {old} END",
        Merge.GREATEST: f"CASE WHEN {new} > {old} THEN {new} ELSE {old} END",
        Merge.LATEST: f"CASE WHEN excluded.last_at >= {table}.last_at THEN {new} ELSE {old} END",
        Merge.KNOWN: f"COALESCE({old}, {new})",
    }[column.info["merge"]]
