"""What every report's page is made of. A page has no script and nothing to fetch."""

from collections.abc import Iterable
from html import escape
from importlib.resources import files

from kvhome_loadtest.report.rows import Section


def document(title: str, subject: str, notes: Iterable[str], body: Iterable[str]) -> str:
    """`body` is markup, and the rest is text."""
    style = files(__package__).joinpath("page.css").read_text()
    paragraphs = "".join(f'<p class="note">{escape(note)}</p>' for note in notes)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>kvhome {escape(title.lower())}</title>
<style>{style}</style>
<h1>{escape(title)}</h1>
<p class="subject">{escape(subject)}</p>
{paragraphs}
{"".join(body)}
</html>
"""


def plot_grid(figures: Iterable[str]) -> str:
    return f'<div class="plots">{"".join(figures)}</div>'


def table(section: Section) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    head = row("th", section.header) if section.header else ""
    body = "".join(row("td", cells) for cells in section.rows)
    kind = "figures" if section.header else "pairs"
    return f'<h2>{section.title}</h2><section><table class="{kind}">{head}{body}</table></section>'
