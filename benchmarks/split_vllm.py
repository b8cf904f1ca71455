"""Warm turns beside cold prompts on two real vLLM engines: split, sticky and interleaved."""

from collections.abc import Sequence

import cyclopts
import uvloop

from benchmarks.live_vllm import DESCRIPTION, engines
from benchmarks.overload.agents import MODEL
from benchmarks.page import machine, publish, table
from benchmarks.routers import Kvhome
from benchmarks.warm_and_cold import WarmAndCold
from harness.engines.servers import bring_up_loopback
from kvhome_loadtest.report.figures import Figures, Percentiles, TokenGaps
from kvhome_loadtest.report.result import Result

# One engine holds every conversation and the last few cold prompts, so that only queueing differs.
CACHE_TOKENS = 24_576
INTERLEAVE = "--long-prefill-token-threshold=128"
SPLIT = "kvhome, one prefill and one decode engine"
SECONDS = 90
# The conversations' own first prompts are computed in this time, and kvhome learns its rates.
# No cold prompt comes before it ends, or a conversation could spend the run waiting to begin.
LEARNING_SECONDS = 30
HEADER = (
    *("Routing", "Warm turns, p50 / p95", "Its p95 against kvhome's"),
    *("Gaps between tokens, p50 / p99 / longest", "Cold prompts, p50 / longest", "Turns"),
)


def main(*, seconds: float = SECONDS, seed: int = 0) -> None:
    """Compare the three. A run with no flags rewrites docs/benchmarks.md.

    Example: `unshare --map-root-user --net python -m benchmarks.split_vllm --seconds 120`
    """
    bring_up_loopback()
    load = WarmAndCold(
        sessions=4,
        session_tokens=500,
        turn_tokens=15,
        output_tokens=8,
        cold_tokens=3_000,
        cold_every_seconds=10,
        cold_from_seconds=LEARNING_SECONDS,
        seconds=seconds,
        seed=seed,
        model=MODEL,
    )
    whole_runs = uvloop.run(_measure(load))
    runs = {name: _measured_part(results, seconds) for name, results in whole_runs.items()}
    ours = _warm_times(runs[SPLIT])
    rows = [[name, *_cells(results, ours)] for name, results in runs.items()]
    report = (
        f"{table(HEADER, rows)}\n\nIn milliseconds; turns are warm and cold. "
        f"Live, on {DESCRIPTION} and {machine()}."
    )
    print(report)
    if (seconds, seed) == (SECONDS, 0):
        publish("split-vllm", report)


async def _measure(load: WarmAndCold) -> dict[str, list[Result]]:
    """Each run has words of its own, so none gains from an earlier one."""
    async with engines(CACHE_TOKENS, with_nixl=True) as (prefill, decode):
        nodes = f"--node={prefill},role=prefill", f"--node={decode},role=decode"
        async with Kvhome([], "--handoff=nixl", *nodes) as router:
            runs = {SPLIT: await load.through([router.url])}
        runs["Sticky, default engines"] = await load.sticky([prefill, decode])
    async with engines(CACHE_TOKENS, INTERLEAVE) as urls:
        return runs | {"Sticky, interleaving engines": await load.sticky(urls)}


def _measured_part(results: Sequence[Result], seconds: float) -> list[Result]:
    for result in results:
        if result.first and result.sent_seconds < LEARNING_SECONDS:
            ended_seconds = result.sent_seconds + result.total_seconds
            assert ended_seconds < LEARNING_SECONDS, "the engines are too slow for this load"
    return [result for result in results if LEARNING_SECONDS <= result.sent_seconds < seconds]


def _warm_times(results: Sequence[Result]) -> Percentiles:
    times = Figures.of([result for result in results if not result.first]).first_token_seconds
    assert times, f"--seconds must be well over {LEARNING_SECONDS}"
    return times


def _cells(results: Sequence[Result], ours: Percentiles) -> list[str]:
    warm, times = [result for result in results if not result.first], _warm_times(results)
    cold_seconds = [result.first_token_seconds or 0 for result in results if result.first]
    gaps, cold = TokenGaps.of(warm), Percentiles.of(cold_seconds)
    return [
        _milliseconds(times.p50, times.p95),
        f"{times.p95 / ours.p95:.1f} times",
        _milliseconds(gaps.p50, gaps.p99, gaps.longest) if gaps else "-",
        _milliseconds(cold.p50, max(cold_seconds)) if cold else "-",
        f"{len(warm)}, {len(cold_seconds)}",
    ]


def _milliseconds(*seconds: float) -> str:
    return " / ".join(f"{each * 1e3:,.0f}" for each in seconds)


if __name__ == "__main__":
    cyclopts.run(main)
