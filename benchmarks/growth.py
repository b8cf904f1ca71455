"""How each feature's CPU grows with ten times the tenants, turns, nodes and waiting requests."""

import asyncio
import hashlib
import json
import resource
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
import cyclopts
import uvloop

from benchmarks.costs import ONE, SETTLE_SECONDS
from benchmarks.mock.conversation import Conversation
from benchmarks.mock.engine import Pace, mock_engines
from benchmarks.page import machine, publish, table
from benchmarks.routers import HOST, Kvhome, cpu_seconds
from harness.processes import kvhome
from kvhome.plumbing.open_files import raise_open_files_limit
from kvhome.plumbing.tasks import in_background

# The usual input.
TENANTS, PRICES, NODES, SESSION_TURNS, WAITING = 100, 100, 8, 100, 200
PROMPT_BYTES = 50_000
# Each node has room for four such prompts.
SMALL_CACHE_TOKENS = PROMPT_BYTES + PROMPT_BYTES // 8
ENDLESS = Pace(events=1, gap_seconds=0, prefill_seconds=1000)
ASKS = 5
IDLE_SECONDS = 5
SESSION = "a-long-session"
PRICED = "--node-price=4", "--input-price=0.15", "--cached-price=0.015", "--output-price=0.6"

Milliseconds = dict[str, float]


def main() -> None:
    """Rewrite the table "Ten times the input" of docs/benchmarks.md."""
    raise_open_files_limit()
    usual, tenfold = (uvloop.run(_measure(times)) for times in (1, 10))
    rows = (
        [name, f"{ms:,.1f}", f"{tenfold[name]:,.1f}", f"{tenfold[name] / ms:.1f}"]
        for name, ms in usual.items()
    )
    report = f"{table(['CPU, ms', 'Usual', 'Ten times', 'Ratio'], rows)}\n\nLive, on {machine()}."
    print(report)
    publish("growth", report)


async def _measure(times: int) -> Milliseconds:
    with TemporaryDirectory() as folder:
        flags = _write_files(Path(folder), times)
        costs = await _with_history(flags, times)
        costs |= await _with_queue(flags, times)
    costs["`kvhome simulate --node-price`"] = await _command_ms(
        "simulate", f"--nodes={2 * times}", "--sessions-per-node=30", "--duration=300", *PRICED
    )
    return costs


def _write_files(folder: Path, times: int) -> list[str]:
    tenants = {
        f"team-{number}": {
            "keys": [f"sha256:{hashlib.sha256(_key(number).encode()).hexdigest()}"],
            "tokens-per-minute": 10**9,
            "adapters": [f"team-{number}-*"],
        }
        for number in range(TENANTS * times)
    }
    price = {"hit": 0.3, "miss": 3, "output": 15}
    models = {f"family-{number}-*": price for number in range(PRICES * times)} | {"*": price}
    (folder / "tenants.yaml").write_text(json.dumps(tenants, indent=1))
    (folder / "prices.yaml").write_text(json.dumps({"models": models}, indent=1))
    return [f"--tenants={folder}/tenants.yaml", f"--prices={folder}/prices.yaml"]


async def _with_history(flags: Sequence[str], times: int) -> Milliseconds:
    """Every tenant has sent a request, and one of them a long session."""
    async with AsyncExitStack() as stack:
        urls = await stack.enter_async_context(mock_engines(NODES * times, ONE))
        router = await stack.enter_async_context(Kvhome(urls, *flags, node_options=",tenants=all"))
        costs = {"A router's start": 1e3 * cpu_seconds(router.process)}
        http = await stack.enter_async_context(_client())

        async def send_each_tenants_request() -> None:
            for number in range(TENANTS * times):
                await _send(http, router, number, Conversation(1000).next_body())
            await asyncio.sleep(SETTLE_SECONDS)

        spent_ms = await _router_ms(router, send_each_tenants_request)
        costs["A tenant's first request"] = spent_ms / (TENANTS * times)
        conversation = Conversation(1000)
        for _ in range(SESSION_TURNS * times):
            await _send(http, router, 0, conversation.next_body(), {"x-session-id": SESSION})
        await asyncio.sleep(SETTLE_SECONDS)

        admin = f"http://{HOST}:{router.admin_port}"
        async with http.get(f"{admin}/api/v1/report?tenant=team-0&rank=cost") as reply:
            session = (await reply.json())["sessions"][0]["session"]
        views = {
            "`/v1/models`": f"{router.url}/v1/models",
            "`/metrics`": f"{admin}/metrics",
            "The dashboard's status": f"{admin}/api/v1/status",
            "The dashboard's report": f"{admin}/api/v1/report",
            "The dashboard's session": f"{admin}/api/v1/session?id={session}",
            "A bill by tenant and key, as CSV": f"{admin}/api/v1/bill?by=tenant&by=key&format=csv",
            "Session Insights: a report": f"{router.url}/insights/api/v1/report",
            "Session Insights: a session": f"{router.url}/insights/api/v1/session?id={session}",
        }
        for name, url in views.items():
            costs[name] = await _view_ms(http, router, url)
        costs["`kvhome report --by tenant`"] = await _command_ms(
            "report", "--by=tenant", f"--admin={admin}"
        )
        costs["`kvhome sessions ID`"] = await _command_ms("sessions", session, f"--admin={admin}")
    return costs


async def _with_queue(flags: Sequence[str], times: int) -> Milliseconds:
    """The engines are busy with prompts that never finish, and requests of many tenants wait."""
    options = f",tenants=all,cache-tokens={SMALL_CACHE_TOKENS}"
    flags = *flags, f"--first-token-seconds={ENDLESS.prefill_seconds}"
    async with AsyncExitStack() as stack:
        urls = await stack.enter_async_context(mock_engines(NODES * times, ENDLESS))
        router = await stack.enter_async_context(Kvhome(urls, *flags, node_options=options))
        http = await stack.enter_async_context(_client())
        requests = (WAITING + 4 * NODES) * times

        async def fill_queue() -> None:
            for number in range(requests):
                body = Conversation(PROMPT_BYTES).next_body()
                sending = _send(http, router, number % (TENANTS * times), body)
                await stack.enter_async_context(in_background(sending))
                await asyncio.sleep(0.005)
            await router.reaches("kvhome_waiting_requests", lambda now: now > 0.9 * WAITING * times)

        costs = {"A request that joins the queue": await _router_ms(router, fill_queue) / requests}
        idle_ms = await _router_ms(router, partial(asyncio.sleep, IDLE_SECONDS))
        costs["A second with that queue"] = idle_ms / IDLE_SECONDS
        admin = f"http://{HOST}:{router.admin_port}"
        costs["... `/metrics`"] = await _view_ms(http, router, f"{admin}/metrics")
        costs["... the dashboard's status"] = await _view_ms(http, router, f"{admin}/api/v1/status")
        costs["... `kvhome nodes`"] = await _command_ms("nodes", f"--admin={admin}")
    return costs


def _key(tenant_number: int) -> str:
    return f"key-of-team-{tenant_number}"


def _client() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)


async def _send(
    http: aiohttp.ClientSession,
    router: Kvhome,
    tenant_number: int,
    body: bytes,
    headers: dict[str, str] | None = None,
) -> None:
    headers = {"x-api-key": _key(tenant_number), **(headers or {})}
    async with http.post(f"{router.url}/v1/chat/completions", data=body, headers=headers) as reply:
        await reply.read()


async def _view_ms(http: aiohttp.ClientSession, router: Kvhome, url: str) -> float:
    async def ask() -> None:
        async with http.get(url, headers={"x-api-key": _key(0)}) as reply:
            await reply.read()

    return median([await _router_ms(router, ask) for _ in range(ASKS)])


async def _router_ms(router: Kvhome, work: Callable[[], Awaitable[None]]) -> float:
    before = cpu_seconds(router.process)
    await work()
    return 1e3 * (cpu_seconds(router.process) - before)


async def _command_ms(*arguments: str) -> float:
    """The CPU of the command's own process."""

    def spent_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent_seconds()
    ended = await kvhome(*arguments, seconds=600)
    if ended.returncode:
        raise RuntimeError(f"kvhome {arguments[0]} failed: {ended.stderr}")
    return 1e3 * (spent_seconds() - before)


if __name__ == "__main__":
    cyclopts.run(main)
