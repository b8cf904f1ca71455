"""What the history costs a router, and how fast it answers when it is large."""

import asyncio
import random
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Literal, get_args

import aiohttp
import cyclopts
import msgspec
import uvloop
from sqlalchemy import make_url

from benchmarks.costs import PACED, PROMPT_BYTES, SETTLE_SECONDS, STREAMS, timed_turn
from benchmarks.history.filling import day_of_requests, fill, vacuum
from benchmarks.limits import SHORT, stalls_ms
from benchmarks.mock.conversation import Conversation
from benchmarks.mock.engine import mock_engines
from benchmarks.page import machine, publish, table
from benchmarks.routers import HOST, Kvhome, cpu_seconds
from harness.postgres import Postgres
from harness.processes import KVHOME
from kvhome.admin.customer_turns import MAX_OPEN_QUERIES
from kvhome.history.database import Database
from kvhome.plumbing.tasks import in_background

Measure = Literal["recording", "sqlite", "postgresql", "turn-log"]
# How many days of single requests each database holds.
DAYS_OF_ROWS = {"sqlite": 1, "postgresql": 10}
ASKS = 5
DAYS_REPORT = "report?since=24h"
VIEWS = {
    "Status": ["status"],
    "Report, 15 minutes": [
        f"report?since=15m&rank={rank}" for rank in ("reread", "cost", "recent")
    ],
    "Report, an hour": [f"report?since=1h&rank={rank}" for rank in ("reread", "cost", "recent")],
    "Report, 24 hours": [f"report?since=24h&rank={rank}" for rank in ("reread", "cost", "recent")],
    "Report of a tenant or a model, 24 hours": [
        "report?since=24h&tenant=team-0",
        "report?since=24h&model=model-0",
    ],
    "Charts": [f"timeline?window={window}" for window in ("15m", "1h", "24h")],
    "A session, a search or a request": [
        "session?id=0000000000000001",
        *("search?id=abcd", "search?id=no-such-id", "request?id=no-such-id"),
    ],
    "A month's bill by tenant": ["bill?since=30d"],
    "... by tenant, key, model and day": ["bill?since=30d&by=tenant&by=key&by=model&by=day"],
}


class Unrecorded(Kvhome):
    program = sys.executable, "-m", "benchmarks.history.unrecorded"


def main(
    *,
    measure: Sequence[Measure] = (),
    rounds: int = 20,
    requests: int = 1_000_000,
    earlier: Path | None = None,
) -> None:
    """Time the history. Each measure rewrites its part of docs/benchmarks.md at the full size.

    Parameters
    ----------
    rounds
        Of whole turns, for the CPU of recording. One takes 4 s.
    requests
        In a day, and in the turn log. PostgreSQL gets ten such days, in 15 GB.
    earlier
        The `router` folder of another version, whose `kvhome report` is timed on the same log.
    """
    for each in measure or get_args(Measure):
        if each == "recording":
            report = uvloop.run(_recording(rounds))
        elif each == "turn-log":
            report = _turn_log(requests, earlier)
        else:
            report = uvloop.run(_views(each, requests))
        print(report := f"{report}\n\nLive, on {machine()}.", flush=True)
        if requests >= 1_000_000 and rounds >= 20:
            publish(f"history-{each}", report)


async def _recording(rounds: int) -> str:
    """The routers serve their turns at the same time, so that the machine's moods touch all."""
    async with Postgres() as postgres, mock_engines(4, PACED) as urls, AsyncExitStack() as stack:
        routers = {
            "Nowhere": Unrecorded(urls),
            "SQLite": Kvhome(urls),
            "PostgreSQL": Kvhome(urls, f"--database={postgres.new_database()}"),
        }
        talks = []
        for router in routers.values():
            await stack.enter_async_context(router)
            talks += [(router.url, Conversation(PROMPT_BYTES)) for _ in range(STREAMS)]

        async def play(url: str, conversation: Conversation, turns: int) -> None:
            await asyncio.sleep(random.uniform(0, 3))
            for _ in range(turns):
                await timed_turn(url, conversation.next_body(), PACED)

        await asyncio.gather(*(play(*talk, 1) for talk in talks))
        await asyncio.sleep(SETTLE_SECONDS)
        before = {name: cpu_seconds(router.process) for name, router in routers.items()}
        await asyncio.gather(*(play(*talk, rounds) for talk in talks))
        await asyncio.sleep(SETTLE_SECONDS)
        spent = {name: cpu_seconds(each.process) - before[name] for name, each in routers.items()}
    rows = (
        [name, f"{1e3 * seconds / rounds / STREAMS:.2f}", f"{seconds / spent['Nowhere']:.3f}"]
        for name, seconds in spent.items()
    )
    return table(["Recorded in", "CPU for a whole turn, ms", "Ratio"], rows)


async def _views(kind: str, a_day: int) -> str:
    async with AsyncExitStack() as stack:
        url = f"sqlite:///{stack.enter_context(TemporaryDirectory())}/history.sqlite"
        if kind == "postgresql":
            server = Postgres("-c", "max_wal_size=4GB", "-c", "maintenance_work_mem=1GB")
            url = (await stack.enter_async_context(server)).new_database()
        database = Database(make_url(url))
        await fill(database, a_day, DAYS_OF_ROWS[kind], time.time())
        await database.close()
        if kind == "postgresql":
            vacuum(url)
        urls = await stack.enter_async_context(mock_engines(4, SHORT))
        kept = "--history-days=30", f"--history-requests={20 * a_day}"
        # Every client sends this header, so the streams need nothing more to be a tenant's.
        flags = f"--database={url}", *kept, "--tenant-header=host"
        router = await stack.enter_async_context(Kvhome(urls, *flags, node_options=",tenants=all"))
        http = await stack.enter_async_context(aiohttp.ClientSession(raise_for_status=True))
        slowest_ms: dict[str, float] = {}

        async def ask(path: str, as_tenant: str | None = None) -> float:
            base = f"{router.url}/insights" if as_tenant else f"http://{HOST}:{router.admin_port}"
            headers = {"host": as_tenant} if as_tenant else {}
            started_at = time.perf_counter()
            async with http.get(f"{base}/api/v1/{path}", headers=headers) as reply:
                async for _ in reply.content.iter_any():
                    pass
            return 1e3 * (time.perf_counter() - started_at)

        async def ask_all() -> None:
            for view, paths in VIEWS.items():
                times = [median([await ask(path) for _ in range(ASKS)]) for path in paths]
                slowest_ms[view] = max(times)
            ask_as_customer = partial(ask, DAYS_REPORT, as_tenant="team-0")
            slowest_ms["Session Insights, 24 hours"] = median(
                [await ask_as_customer() for _ in range(ASKS)]
            )
            async with in_background(_flood(ask_as_customer)):
                times = [await ask(DAYS_REPORT) for _ in range(4 * ASKS)]
            slowest_ms["Report, 24 hours, while a customer asks without pause"] = median(times)

        stall_ms, direct_ms = await stalls_ms(ask_all(), router.url, urls[0])
    rows = [[view, f"{ms:,.0f}"] for view, ms in slowest_ms.items()]
    rows += [[f"Longest stall of a stream meanwhile (direct: {direct_ms:.0f})", f"{stall_ms:.0f}"]]
    name = "SQLite" if kind == "sqlite" else "PostgreSQL"
    return table([f"{a_day * DAYS_OF_ROWS[kind]:,} requests in {name}", "ms"], rows)


async def _flood(ask: Callable[[], Awaitable[float]]) -> None:
    async def keep_asking() -> None:
        while True:
            await ask()

    await asyncio.gather(*(keep_asking() for _ in range(MAX_OPEN_QUERIES)))


def _turn_log(lines: int, earlier: Path | None) -> str:
    seconds: dict[str, float] = {}
    with TemporaryDirectory() as folder:
        log = Path(folder, "turns.jsonl")
        with log.open("wb") as file:
            for turn in day_of_requests(lines, time.time()):
                file.write(msgspec.json.encode(turn) + b"\n")
        for name, source in {"This version": None, "The earlier one": earlier}.items():
            if source or not seconds:
                started_at = time.perf_counter()
                command = [*KVHOME, "report", str(log)]
                subprocess.run(command, cwd=source, check=True, stdout=subprocess.DEVNULL)
                seconds[name] = time.perf_counter() - started_at
    rows = ([name, f"{each:.1f}"] for name, each in seconds.items())
    return table([f"`kvhome report` on {lines:,} lines", "s"], rows)


if __name__ == "__main__":
    cyclopts.run(main)
