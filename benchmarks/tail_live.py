"""Small turns among cold prompts, live: two replicas of kvhome against sticky routing."""

import asyncio

import cyclopts
import uvloop

from benchmarks.live_fleet import engines, replicas
from benchmarks.page import machine, publish, table
from benchmarks.warm_and_cold import WarmAndCold
from kvhome_loadtest.report.figures import Percentiles
from kvhome_loadtest.report.result import Result

NODES = 4
SPEEDS = {"Fast": 4.0, "Slow": 0.5}
SESSIONS, SESSION_TOKENS, TURN_TOKENS = 12, 6_000, 100
COLD_TOKENS = 40_000
# A cold prompt takes 4.4 s at speed 1, so this keeps about a fifth of the fleet busy with them.
COLD_EVERY_SECONDS = 5.5
LEARNING_SECONDS = 15


def main(*, seconds: float = 60, seed: int = 0) -> None:
    """Measure small turns' first-token time, and rewrite that table in docs/benchmarks.md.

    Example: `python -m benchmarks.tail_live --seconds 120`
    """
    rows = []
    for name, speed in SPEEDS.items():
        ours, theirs = (_small(each, seconds) for each in uvloop.run(_both(speed, seconds, seed)))
        times = [_times(theirs), _times(ours)]
        cells = [f"{t.p50 * 1e3:,.0f} / {t.p95 * 1e3:,.0f} / {t.p99 * 1e3:,.0f}" for t in times]
        ratio = f"{times[0].p95 / times[1].p95:.1f} times"
        rows.append([f"{name}, `--speed {speed:g}`", *cells, ratio, f"{len(theirs)}, {len(ours)}"])
    header = ["Engines", "Sticky", "kvhome", "p95 lower by", "Turns"]
    report = f"{table(header, rows)}\n\nIn milliseconds, p50 / p95 / p99. Live, on {machine()}."
    print(report)
    publish("tail-live", report)


async def _both(speed: float, seconds: float, seed: int) -> tuple[list[Result], list[Result]]:
    """At once, so that the machine's noise falls on both alike."""
    load = WarmAndCold(
        sessions=SESSIONS,
        session_tokens=SESSION_TOKENS,
        turn_tokens=TURN_TOKENS,
        output_tokens=4,
        cold_tokens=COLD_TOKENS,
        cold_every_seconds=COLD_EVERY_SECONDS / speed,
        seconds=seconds,
        seed=seed,
    )
    async with (
        engines(NODES, f"--speed={speed}") as routed,
        engines(NODES, f"--speed={speed}") as direct,
        replicas(2, routed) as routers,
    ):
        return await asyncio.gather(load.through(routers), load.sticky(direct))


def _times(results: list[Result]) -> Percentiles:
    times = Percentiles.of(result.first_token_seconds for result in results)
    assert times, f"--seconds must be over {LEARNING_SECONDS}"
    return times


def _small(results: list[Result], seconds: float) -> list[Result]:
    return [r for r in results if not r.first and LEARNING_SECONDS <= r.sent_seconds < seconds]


if __name__ == "__main__":
    cyclopts.run(main)
