"""Figures on a terminal. Whatever a client named is printed as text, never as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from kvhome.insight.advice import duration
from kvhome.insight.figures import Figures, Share
from kvhome.insight.names import printable

ABSENT = "-"
# For a pipe or a file, which has no width of its own.
PIPE_COLUMNS = 160


class Page:
    def __init__(self) -> None:
        self._console = Console()
        if not self._console.is_terminal:
            self._console.width = PIPE_COLUMNS

    def line(self, text: str = "", style: str = "", indent: int = 0) -> None:
        self._console.print(Padding.indent(Text(printable(text), style), indent) if text else "")

    def heading(self, text: str) -> None:
        self.line()
        self.line(text, "bold")

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """A column whose name starts with `>` is aligned right."""
        table = Table(box=None, pad_edge=False, header_style="dim", show_header=any(columns))
        for index, name in enumerate(columns):
            right = name.startswith(">")
            table.add_column(
                name.lstrip(">"),
                justify="right" if right else "left",
                overflow="fold",
                no_wrap=index == 0,
            )
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        self._console.print(table)

    def figures(self, figures: Figures, *more: Sequence[str]) -> None:
        self.table(["", ""], [*_figure_rows(figures), *more])

    def silent(self, replicas: Sequence[str]) -> None:
        if replicas:
            self.line(
                f"No answer from replica {', '.join(replicas)}: its turns are missing.", "yellow"
            )


def _figure_rows(figures: Figures) -> Iterable[Sequence[str]]:
    failed = f", {figures.failed:,} failed" if figures.failed else ""
    yield "Turns", f"{figures.turns:,}, with {counted(figures.breaks, 'break')}{failed}"
    of = f"{figures.cache_read_tokens:,} of {figures.counted_tokens:,} prompt tokens"
    yield "Hit rate", f"{figures.hit_rate.text} ({of})" if figures.hit_rate else "not reported"
    if figures.hit_rate:
        yield "Re-read", f"{figures.reread_tokens:,} tokens"
    yield "Stayed home", percent(figures.home_share)
    for currency, money in figures.money.items():
        cost, saved, breaks = (
            amount(each, currency) for each in (money.cost, money.saved, money.breaks)
        )
        priced = f" for {figures.priced_turns:,} priced turns" * (
            figures.priced_turns < figures.turns
        )
        yield "Cost", f"{cost}{priced}; the cache saved {saved}; breaks cost {breaks}"
    if figures.joules:
        yield "Energy", f"{figures.joules:,.0f} J"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def amount(value: float, currency: str) -> str:
    return f"{value:,.{2 if abs(value) >= 1 else 4}f} {currency}"


def percent(share: Share | None) -> str:
    return share.text if share else ABSENT


def number(count: int | None) -> str:
    return ABSENT if count is None else f"{count:,}"


def seconds(time: float | None) -> str:
    return ABSENT if time is None else duration(time)
