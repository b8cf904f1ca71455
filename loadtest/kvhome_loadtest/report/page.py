"""The report as one web page."""

from collections.abc import Mapping

from kvhome_loadtest.report import plots
from kvhome_loadtest.report.figures import Figures
from kvhome_loadtest.report.markup import document, plot_grid, table
from kvhome_loadtest.report.rows import duration, percent, sections
from kvhome_loadtest.report.summary import Report


def page(report: Report, subject: str) -> str:
    summary, *others = map(table, sections(report))
    body = [summary, plot_grid(_plots(report)), *others]
    return document("Load test", subject, report.notes, body)


def _plots(report: Report) -> list[str]:
    run = report.measured
    times = [(at, t) for at, step in run.timeline.items() if (t := step.first_token_seconds)]
    waits = {"p50": [(at, t.p50) for at, t in times], "p95": [(at, t.p95) for at, t in times]}
    rounds = {"warm": run.warm, "cold": run.cold, "control": report.control}
    waits_by_round = {
        f"{name} {rank}": seconds
        for name, figures in rounds.items()
        if figures and (t := figures.first_token_seconds)
        for rank, seconds in (("p50", t.p50), ("p95", t.p95))
    }
    loads = {name: node.requests for name, node in run.by_node.items()}
    events = {name: e.hit_rate for name, e in run.by_event.items() if e.hit_rate is not None}
    return [
        _hit_rates("Hit rate after idling", report.gaps.by_seconds if report.gaps else {}),
        _hit_rates("Hit rate over time", run.timeline),
        plots.lines("First-token time", waits, duration),
        plots.bars("First-token time by round", waits_by_round, duration),
        plots.bars("Requests by node", loads, "{:,}".format),
        plots.bars("Hit rate by event", events, percent),
    ]


def _hit_rates(title: str, by_seconds: Mapping[float, Figures]) -> str:
    steps = by_seconds.items()
    series = {
        "measured": [(at, f.hit_rate) for at, f in steps if f.hit_rate is not None],
        "ideal": [(at, f.ideal_hit_rate) for at, f in steps if f.ideal_hit_rate is not None],
    }
    return plots.lines(title, series, "{:.0%}".format)
