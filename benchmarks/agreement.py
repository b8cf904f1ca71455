"""One small scenario, live and simulated, to check the simulation against the real thing."""

import cyclopts
import uvloop
from msgspec.structs import replace

from benchmarks.live_fleet import engines, play, replicas
from benchmarks.page import machine, publish, table
from kvhome_loadtest.report.result import Result
from kvhome_loadtest.report.summary import summarize
from kvhome_loadtest.simulation.run import Simulation
from kvhome_loadtest.simulation.scenario import Scenario
from kvhome_loadtest.workloads.agent import Agents
from kvhome_loadtest.workloads.session import Session, Shape

FLEET = Scenario(nodes=4, pool=True, replicas=2)
SESSIONS, TURNS, CONTEXT_TOKENS = 24, 10, 64_000
START_EVERY_SECONDS, MAX_PAUSE_SECONDS = 1.5, 4


def main(*, seed: int = 0) -> None:
    """Compare the two, and rewrite that table in docs/benchmarks.md.

    Example: `python -m benchmarks.agreement --seed 1`
    """
    agents = Shape(max_pause_seconds=MAX_PAUSE_SECONDS).apply(Agents(seed, TURNS, CONTEXT_TOKENS))
    sessions = [
        replace(session, start_seconds=number * START_EVERY_SECONDS)
        for number, session in zip(range(SESSIONS), agents, strict=False)
    ]
    runs = {"Live": uvloop.run(_live(sessions)), "Simulated": Simulation(FLEET).play(sessions)}
    rows = []
    for name, results in runs.items():
        run = summarize(results).measured
        times = [f"{getattr(run.first_token_seconds, p):.2f} s" for p in ("p50", "p95", "p99")]
        shares = [f"{share:.2%}" for share in (run.hit_rate, run.home_token_share)]
        rows.append([name, str(run.requests), *shares, *times])
    header = ["Run", "Requests", "Hit rate", "Tokens home", "p50", "p95", "p99"]
    report = f"{table(header, rows)}\n\nOn {machine()}."
    print(report)
    publish("agreement", report)


async def _live(sessions: list[Session]) -> list[Result]:
    async with engines(FLEET.nodes) as urls, replicas(FLEET.replicas, urls) as routers:
        return await play(routers, sessions)


if __name__ == "__main__":
    cyclopts.run(main)
