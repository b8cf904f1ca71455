"""`kvhome sim-engine`."""

import asyncio
import signal
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Annotated

import uvloop
from cyclopts import Parameter, validators

from kvhome.errors import UserError
from kvhome.plumbing.address import Address
from kvhome.plumbing.open_files import raise_open_files_limit
from kvhome_workers.simulated.pool import DEFAULT_POOL_TOKENS, SharedPool
from kvhome_workers.simulated.pool_directory import DirectoryPool
from kvhome_workers.simulated.server import SimulatedEngine
from kvhome_workers.simulated.settings import EngineSettings

Positive = Annotated[int, Parameter(validator=validators.Number(gt=0))]


def sim_engine(
    *,
    listen: str = "127.0.0.1:8000",
    count: Positive = 1,
    pool: bool = False,
    pool_dir: Path | None = None,
    pool_tokens: Positive = DEFAULT_POOL_TOKENS,
    settings: Annotated[EngineSettings | None, Parameter(name="*")] = None,
) -> None:
    """Run engines that answer like vLLM or SGLang, with a real prefix cache and no GPU.

    Example: `kvhome sim-engine --listen 127.0.0.1:8000 --count 4 --pool --speed 10`

    Parameters
    ----------
    listen
        HOST:PORT of the first engine. Port 0 picks free ports.
    count
        How many engines to run, on consecutive ports.
    pool
        Give the engines a shared KV pool, with LMCache's prefetch API.
    pool_dir
        Share the pool with other processes through this directory. Implies --pool.
    pool_tokens
        The size of the pool.
    """
    host, port = Address.parse(listen)
    if port + count > 65536:
        raise UserError(f"{count} engines from port {port} go past the last port, 65535")
    shared = SharedPool(pool_tokens) if pool else None
    if pool_dir:
        shared = DirectoryPool(pool_dir, pool_tokens)
    addresses = [Address(host, port + index if port else 0) for index in range(count)]
    with suppress(ValueError):  # macOS may refuse a limit that it reports as allowed.
        raise_open_files_limit()
    uvloop.run(_serve([SimulatedEngine(settings, shared, address) for address in addresses]))


async def _serve(engines: list[SimulatedEngine]) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with AsyncExitStack() as stack:
        for engine in engines:
            await stack.enter_async_context(engine)
        for engine in engines:
            print(f"simulated engine at {engine.url}", flush=True)
        await stopped.wait()
