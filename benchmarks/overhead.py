"""What kvhome costs beside the Rust routers, as ratios within one run."""

from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Literal, get_args

import cyclopts
import uvloop

from benchmarks import costs
from benchmarks.install import version
from benchmarks.page import machine, publish, table

Measure = Literal["cpu", "follow-up", "first", "small", "first-token", "first-token-4mb", "memory"]
Name = Literal["kvhome", "smg", "sglang-router"]


def main(
    *,
    measure: Sequence[Measure] = (),
    router: Sequence[Name] = (),
    rounds: int = 8,
    samples: int = 1000,
) -> None:
    """Compare the routers' overhead. Only a run of everything rewrites docs/benchmarks.md.

    Each router's process id is printed, for a profiler to attach to.

    Example: `python -m benchmarks.overhead --measure cpu --router kvhome --rounds 3`

    Parameters
    ----------
    rounds
        Of each CPU measure. One takes up to 4 s a router.
    samples
        Of first-token time at 400 KB. At 4 MB it takes 0.3 times as many.
    """
    names = router or get_args(Name)
    measures: dict[str, Callable[[], Coroutine[None, None, list[costs.Row]]]] = {
        "cpu": lambda: costs.cpu(names, rounds),
        **{shape: partial(costs.short_replies, names, rounds, shape) for shape in costs.SHAPES},
        "first-token": lambda: costs.first_token(names, 400_000, samples),
        "first-token-4mb": lambda: costs.first_token(names, 4_000_000, samples * 3 // 10),
        "memory": lambda: costs.memory(names),
    }
    rows = [row for each in measure or measures for row in uvloop.run(measures[each]())]
    header = ["Measure", *names, "kvhome over the cheaper peer"]
    peers = " and ".join(f"{package} {version(package)}" for package in costs.PEER_FLAGS)
    report = f"{table(header, map(_cells, rows))}\n\nLive, on {machine()}, with {peers}."
    print(report)
    if not (measure or router):
        publish("overhead", report)


def _cells(row: costs.Row) -> list[str]:
    ours = row.by_router.get("kvhome")
    cheaper = min((cost for name, cost in row.by_router.items() if name != "kvhome"), default=0)
    ratio = f"{ours / cheaper:.2f}" if ours is not None and cheaper > 0 and row.is_cost else ""
    figures = [f"{value:.{2 if value < 50 else 0}f}" for value in row.by_router.values()]
    return [row.title, *figures, ratio]


if __name__ == "__main__":
    cyclopts.run(main)
