"""How one replica and its etcd bear a large fleet."""

import gc
from collections.abc import Sequence
from typing import Literal

import cyclopts
import uvloop

from benchmarks import limits
from benchmarks.page import machine, publish, table
from kvhome.plumbing.open_files import raise_open_files_limit

Measure = Literal["idle", "sessions", "streams", "writes", "reports"]


def main(*, measure: Sequence[Measure] = (), sessions: int = 100_000, streams: int = 5000) -> None:
    """Measure kvhome at scale. Only a run of every measure rewrites docs/benchmarks.md.

    Example: `python -m benchmarks.scale --measure sessions --sessions 10000`
    """
    raise_open_files_limit()
    gc.disable()  # a collection here would be taken for the router's stall
    measures = {
        "idle": limits.idle,
        "sessions": lambda: limits.sessions(sessions),
        "streams": lambda: limits.streams(streams),
        "writes": limits.writes,
        "reports": limits.reports,
    }
    figures = [figure for each in measure or measures for figure in uvloop.run(measures[each]())]
    report = table(["Measure", "Figure"], map(_cells, figures))
    report += f"\n\nLive, on {machine()}."
    print(report)
    if not measure:
        publish("scale", report)


def _cells(figure: limits.Figure) -> list[str]:
    title, value, unit = figure
    return [title, f"{value:,.{1 if value < 100 else 0}f} {unit}".strip()]


if __name__ == "__main__":
    cyclopts.run(main)
