"""Charts of seconds as SVG files that stand alone, on a light page or a dark one."""

import math
from collections.abc import Mapping, Sequence
from html import escape

WIDTH = 720
OURS, THEIRS, INK, GRID = "#1f6feb", "#8c959f", "#24292f", "#d8dee4"


def bar_chart(title: str, seconds: Mapping[str, float]) -> str:
    left, longest, shapes = 220, max(seconds.values()), []
    for row, (name, value) in enumerate(seconds.items()):
        y, width = 48 + row * 26, value / longest * (WIDTH - left - 70)
        shapes += [
            _text(left - 10, y + 14, name, "end"),
            f'<rect x="{left}" y="{y}" width="{width:.1f}" height="18" fill="{_colour(name)}"/>',
            _text(left + width + 8, y + 14, f"{value:.1f} s", "start"),
        ]
    return _svg(title, 60 + 26 * len(seconds), shapes)


def line_chart(title: str, curves: Mapping[str, Sequence[tuple[int, float]]]) -> str:
    """The seconds are on a logarithmic scale. Curves of interleaving engines are dashed."""
    left, right, top, bottom = 60, 540, 48, 330
    points = [point for curve in curves.values() for point in curve]
    most_x, most_y = max(x for x, _ in points), max(y for _, y in points) * 1.2

    def at(x: float, y: float) -> tuple[float, float]:
        height = math.log(y) / math.log(most_y)
        return round(left + x / most_x * (right - left), 1), round(
            bottom - height * (bottom - top), 1
        )

    shapes = [_text(at(x, 1)[0], bottom + 20, str(x), "middle") for x in range(0, most_x + 1, 15)]
    for tick in (tick for tick in (1, 2, 5, 10, 20, 50) if tick < most_y):
        y = at(0, tick)[1]
        shapes.append(f'<path d="M{left} {y}H{right}" stroke="{GRID}"/>')
        shapes.append(_text(left - 8, y + 4, f"{tick} s", "end"))
    for row, (name, curve) in enumerate(curves.items()):
        dashes = "6 4" if "interleaved" in name else "none"
        pen = f'fill="none" stroke="{_colour(name)}" stroke-width="2.5" stroke-dasharray="{dashes}"'
        path = " ".join("{},{}".format(*at(*point)) for point in curve)
        y = top + 10 + row * 24
        shapes.append(f'<polyline points="{path}" {pen}/><path d="M{right + 14} {y}h26" {pen}/>')
        shapes.append(_text(right + 46, y + 4, name, "start"))
    return _svg(title, bottom + 34, shapes)


def _colour(name: str) -> str:
    return OURS if name.startswith("kvhome") else THEIRS


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(title: str, height: int, shapes: Sequence[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
            f'width="{WIDTH}" font-family="sans-serif" font-size="13" fill="{INK}">',
            f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>',
            f'<text x="16" y="26" font-size="15" font-weight="bold">{escape(title)}</text>',
            *shapes,
            "</svg>\n",
        ]
    )
