"""The judge's tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.judge.outcome import Figures, Outcome
from benchmarks.judge.runs import SIZER, Outcomes
from benchmarks.judge.targets import Check, seconds
from benchmarks.page import table


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        return table(self.header, self.rows)

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def by_kind(results: Mapping[str, Outcomes]) -> Table:
    rows = []
    for load, outcomes in results.items():
        routers = _routers(outcomes)
        for kind in sorted({kind for each in routers.values() for kind in each.kinds}):
            rows += [
                [load, kind, name, *_cells(outcome.kinds[kind])]
                for name, outcome in routers.items()
                if kind in outcome.kinds
            ]
    header = ["Load", "Requests", "Router", "Turns", "Hits", "p50", "p95", "Longest", "Refused"]
    return Table([*header, "Waited for room"], rows)


def totals(results: Mapping[str, Outcomes]) -> Table:
    names = list(dict.fromkeys(name for each in results.values() for name in _routers(each)))
    sizers = dict.fromkeys(
        name
        for outcomes in results.values()
        for name, outcome in outcomes.items()
        if outcome.nodes_needed is not None
    )
    rows = []
    for load, outcomes in results.items():
        turns = [f"{outcomes[name].turns:,.0f}" if name in outcomes else "" for name in names]
        nodes = [f"{outcomes[n].nodes_needed:.1f}" if n in outcomes else "" for n in sizers]
        rows.append([load, *turns, *nodes])
    header = [*(f"Turns: {name}" for name in names), *(f"Nodes: {name}" for name in sizers)]
    return Table(["Load", *header], rows)


def verdicts(checks: Mapping[str, Sequence[Check]]) -> Table:
    """`checks` is by the load's name. Each target has a row, and so has each check that fails."""
    by_target = defaultdict(list)
    for load, found in checks.items():
        for check in found:
            by_target[check.target].append((load, check))
    rows = []
    for target, pairs in by_target.items():
        missed = [(load, check) for load, check in pairs if not check.met]
        count = f"{len(pairs) - len(missed)} of {len(pairs)} checks pass"
        rows.append([target, "MISSED" if missed else "met", count])
        rows += [["", load, f"{check.measure}: {check.evidence}"] for load, check in missed]
    return Table(["Target", "Verdict", "Evidence"], rows)


def _routers(outcomes: Outcomes) -> dict[str, Outcome]:
    return {name: outcome for name, outcome in outcomes.items() if name != SIZER.name}


def _cells(figures: Figures) -> list[str]:
    longest = seconds(figures.longest_seconds)
    return [
        f"{figures.turns:,.0f}",
        f"{figures.hit_rate:.0%}",
        seconds(figures.p50_seconds),
        seconds(figures.p95_seconds),
        f"endless ({longest})" if figures.refused else longest,
        f"{figures.refused:,.0f}",
        f"{figures.waited_for_room:,.0f}",
    ]
