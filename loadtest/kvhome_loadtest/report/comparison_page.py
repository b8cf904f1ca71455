"""A comparison as one web page. An entrant has the same colour in every plot."""

from collections.abc import Callable
from html import escape

from kvhome_loadtest.report import comparison_rows, plots, rows
from kvhome_loadtest.report.comparison import Comparison, Entrant
from kvhome_loadtest.report.figures import Figures
from kvhome_loadtest.report.markup import document, plot_grid, table
from kvhome_loadtest.report.measures import MEASURES


def comparison_page(comparison: Comparison) -> str:
    *results, settings = map(table, comparison_rows.sections(comparison))
    details = [_details(name, entrant) for name, entrant in comparison.entrants.items()]
    body = [
        *results,
        plot_grid(_timelines(comparison)),
        plot_grid(_bars(comparison)),
        settings,
        "<h2>Each run in full</h2>",
        *details,
    ]
    return document("Comparison", comparison.subject, comparison_rows.notes(comparison), body)


def _timelines(comparison: Comparison) -> list[str]:
    def plot(title: str, figure: Callable[[Figures], float | None], label: plots.Format) -> str:
        series = {
            name: [
                (at, value)
                for at, step in entrant.report.measured.timeline.items()
                if (value := figure(step)) is not None
            ]
            for name, entrant in comparison.entrants.items()
        }
        return plots.lines(title, series, label)

    return [
        plot("Hit rate over time", lambda step: step.hit_rate, "{:.0%}".format),
        plot(
            "First token p95 over time",
            lambda step: step.first_token_seconds.p95 if step.first_token_seconds else None,
            rows.duration,
        ),
    ]


def _bars(comparison: Comparison) -> list[str]:
    charts = []
    for key, verdict in comparison.verdicts().items():
        measure = MEASURES[key]
        if any(verdict.figures.values()):
            hint = f"{'higher' if measure.higher_wins else 'lower'} is better"
            labels = comparison_rows.cells(measure, verdict)
            charts.append(
                plots.ranking(measure.title, hint, verdict.figures, labels, verdict.winners)
            )
    return charts


def _details(name: str, entrant: Entrant) -> str:
    tables = "".join(map(table, rows.sections(entrant.report)))
    return f"<details><summary>{escape(name)}</summary>{tables}</details>"
