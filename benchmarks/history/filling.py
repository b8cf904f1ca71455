"""Fills a database with a busy fleet's month."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import psycopg
from sqlalchemy import ColumnElement, Connection, Table, insert, select

from kvhome.history import tables
from kvhome.history.database import Database
from kvhome.history.periods import DAY, PERIODS
from kvhome.history.sums import Sums
from kvhome.history.writing import add_requests
from kvhome.insight.record import FORMAT_VERSION, Cause, Kind, Money, Spent, TurnRecord
from kvhome.scheduling.attempt import Outcome

DAYS = 30
TENANTS, KEYS_OF_TENANT, MODELS, CLIENTS, NODES = 50, 2, 4, 3, 32
# So many agents are at work at once, each for about so many turns. Other requests are single chats.
AGENTS, AGENT_TURNS, AGENT_SHARE = 300, 60, 0.7
BREAK_SHARE = 0.08
# `service` is only what a customer is shown, and is never recorded.
CAUSES = [cause for cause in Cause if cause is not Cause.SERVICE]
ROWS_AT_A_TIME = 20_000
LONG_SECONDS = 3600


def day_of_requests(count: int, until: float) -> Iterator[TurnRecord]:
    chance = random.Random(1)

    def names() -> dict[str, str]:
        tenant = int(TENANTS * chance.random() ** 2)  # A few tenants send much of the traffic.
        return {
            "tenant": f"team-{tenant}",
            "key_id": f"{tenant:04x}{chance.randrange(KEYS_OF_TENANT):04x}",
            "model": f"model-{int(MODELS * chance.random() ** 2)}",
            "client": f"client-{chance.randrange(CLIENTS)}",
            "node": f"node-{chance.randrange(NODES)}",
        }

    agents = [(f"{n:016x}", names(), 0) for n in range(AGENTS)]
    for number in range(count):
        slot = chance.randrange(AGENTS) if chance.random() < AGENT_SHARE else None
        if slot is None or chance.random() < 1 / AGENT_TURNS:
            session, whose, turn = f"{chance.getrandbits(64):016x}", names(), 1
        else:
            session, whose, turn = agents[slot]
            turn += 1
        if slot is not None:
            agents[slot] = session, whose, turn
        prompt_tokens = 2000 + 1500 * turn + chance.randrange(1000)
        broke = turn > 1 and chance.random() < BREAK_SHARE
        read = 0 if broke or turn == 1 else prompt_tokens - 1500
        first_token_seconds = chance.lognormvariate(-1, 1)
        yield TurnRecord(
            version=FORMAT_VERSION,
            started_at=until - DAY + DAY * number / count,
            request_id=f"{chance.getrandbits(96):024x}",
            route="/v1/chat/completions",
            session=session,
            branch=session,
            turn=turn,
            client_version="1.0",
            previous_node=whose["node"] if turn > 1 else None,
            runner_up="node-0",
            runner_up_extra_seconds=chance.random(),
            reason="home",
            outcome=Outcome.COMPLETED,
            prompt_tokens=prompt_tokens,
            input_tokens=prompt_tokens - read,
            cache_read_tokens=read,
            cache_write_tokens=0,
            output_tokens=300,
            expected_cached_tokens=read,
            first_token_seconds=first_token_seconds,
            total_seconds=first_token_seconds + 5 * chance.random(),
            spent=Spent(0.0, 0.0, first_token_seconds, chance.random()),
            idle_seconds=chance.random(),
            kind=Kind.BREAK if broke else Kind.APPEND,
            causes=(chance.choice(CAUSES),) if broke else (),
            reread_tokens=prompt_tokens - 1500 if broke else 0,
            currency="USD",
            money=Money((prompt_tokens - 0.9 * read) * 3e-6, read * 2.7e-6),
            **whose,  # type: ignore[arg-type]
        )


async def fill(database: Database, a_day: int, days_of_rows: int, now: float) -> None:
    """The last day is written as a router writes it. The days before are copies of it: all with
    their sums, and the latest with their requests and sessions too."""
    turns = day_of_requests(a_day, now)
    while some := list(islice(turns, ROWS_AT_A_TIME)):
        await database.write(partial(_write, turns=some), LONG_SECONDS)
    await database.write(partial(_copy, days_of_rows=days_of_rows, now=now), LONG_SECONDS)


def vacuum(url: str) -> None:
    """PostgreSQL would have done this by itself as the days went by. Until it has, a ranking of
    sessions cannot be read from the index alone."""
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")


def _write(connection: Connection, turns: list[TurnRecord]) -> None:
    sums = Sums()
    for turn in turns:
        sums.count(turn)
    add_requests(connection, turns)
    sums.write(connection)


def _copy(connection: Connection, days_of_rows: int, now: float) -> None:
    for table in (tables.account_sums, tables.node_sums, tables.reread_sums, tables.first_tokens):
        # The day has parts of two dates, and of 25 hours. One of each is copied.
        seconds, start = table.c.seconds, table.c.start
        is_date = (seconds == DAY) & (start == now // DAY * DAY - DAY)
        for days in range(1, DAYS):
            lengths = [each for each, kept in PERIODS.items() if each < DAY and days * DAY < kept]
            is_shorter = seconds.in_(lengths) & (start > now - DAY)
            if days == 1:  # The latest period's copy would land on the day's first.
                is_shorter &= start + seconds <= now
            _shifted(connection, table, days, is_date | is_shorter, "start")

    copied = tables.requests, tables.session_sums, tables.session_rereads
    indexes = [index for table in copied for index in table.indexes] if days_of_rows > 1 else []
    for index in indexes:
        index.drop(connection)
    for days in range(1, days_of_rows):
        is_original = tables.requests.c.started_at >= now - DAY
        _shifted(connection, tables.requests, days, is_original, "started_at", rename=True)
        for table in copied[1:]:
            is_original = table.c.last_at >= now - DAY
            _shifted(connection, table, days, is_original, "first_at", "last_at", rename=True)
    for index in indexes:
        index.create(connection)


def _shifted(
    connection: Connection,
    table: Table,
    days: int,
    wanted: ColumnElement[bool],
    *times: str,
    rename: bool = False,
) -> None:
    """Copies the wanted rows to so many days earlier, under new ids if it is to `rename` them."""
    columns = [column for column in table.columns if column is not table.autoincrement_column]
    values: list[ColumnElement[Any]] = []
    for column in columns:
        if column.name in times:
            values.append(column - days * DAY)
        elif rename and column.name in ("session", "request_id"):
            values.append(column + str(days))
        else:
            values.append(column)
    connection.execute(insert(table).from_select(columns, select(*values).where(wanted)))
