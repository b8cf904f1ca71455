"""The report for a terminal. Names and errors come from endpoints, so nothing is markup."""

from collections.abc import Iterable

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from kvhome_loadtest.report.rows import Section


def print_sections(sections: Iterable[Section], notes: Iterable[str] = ()) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for title, header, rows in sections:
        table = Table(box=box.SIMPLE_HEAD if header else None, show_header=bool(header))
        table.show_edge = False
        for index, name in enumerate(header or ("", "")):
            table.add_column(name, justify="right" if header and index else "left", overflow="fold")
        for row in rows:
            table.add_row(*row)
        console.print(title, style="bold")
        console.print(table)
        console.print()
    for note in notes:
        console.print(note)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())
