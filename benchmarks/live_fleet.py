"""Simulated engines and kvhome replicas as processes, and a workload played against them."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from benchmarks.routers import HOST, Kvhome
from harness.etcd import Member
from harness.processes import KVHOME, Process, until
from kvhome_loadtest.live.apis import CHAT
from kvhome_loadtest.live.endpoints import Access, connect
from kvhome_loadtest.live.player import Client, Player
from kvhome_loadtest.report.result import Result
from kvhome_loadtest.workloads.session import Session


@asynccontextmanager
async def engines(count: int, *flags: str) -> AsyncIterator[list[str]]:
    """Their URLs. They share a pool."""
    command = ("sim-engine", f"--listen={HOST}:0", f"--count={count}", "--pool", *flags)
    with Process(*KVHOME, *command) as process:
        await until(lambda: process.output.count("simulated engine at") == count, 120)
        yield [word for word in process.output.split() if word.startswith("http://")]


@asynccontextmanager
async def replicas(count: int, engine_urls: Sequence[str]) -> AsyncIterator[list[str]]:
    async with Member() as etcd, AsyncExitStack() as stack:
        routers = [
            Kvhome(engine_urls, f"--etcd={etcd.endpoint}", "--pool=warmup") for _ in range(count)
        ]
        yield [(await stack.enter_async_context(router)).url for router in routers]


async def play(
    urls: Sequence[str], sessions: Iterable[Session], model: str = "sim"
) -> list[Result]:
    """Each session has a start time."""
    access = Access(CHAT)
    async with AsyncExitStack() as stack:
        endpoints = [await stack.enter_async_context(connect(url, access)) for url in urls]
        player = Player(endpoints, Client(access, model))
        await player.play(sessions, concurrency=1)
    if errors := {result.error for result in player.results if result.error}:
        raise RuntimeError(f"requests failed: {errors}")
    return player.results
