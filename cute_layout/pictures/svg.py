"""A picture as SVG. It has its own white ground, so that it reads on a dark page too."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from html import escape

from .panels import BLANK, INK, Panel

FONT_SIZE = 12
CHARACTER = 7.3  # the advance of a monospace font at that size
LINE = 14
TITLE_LINE = 20
PADDING = 10
GAP = 18
FAINT = "#6e7781"


def _width(characters: int) -> int:
    return round(characters * CHARACTER)


def _text(x: float, y: float, text: str, style: str = "") -> str:
    """Centred on (x, y), unless the style anchors it otherwise."""
    return f'<text x="{x:g}" y="{y + FONT_SIZE / 3:g}"{style and " "}{style}>{escape(text)}</text>'


class _Table:
    """A panel with its measurements."""

    def __init__(self, panel: Panel, margin: int, label_width: int) -> None:
        self.panel, self.margin = panel, margin
        self.cell_width, self.cell_height = max(_width(label_width) + PADDING, 24), panel.label_height * LINE + PADDING
        self.top = TITLE_LINE * bool(panel.title) + TITLE_LINE * bool(panel.columns)
        self.width = margin + max(panel.columns * self.cell_width, _width(len(panel.title)))
        self.height = self.top + len(panel.cells) * self.cell_height

    def elements(self, left: int, top: int) -> Iterator[str]:
        left += self.margin
        if self.panel.title:
            yield _text(left, top + TITLE_LINE / 2, self.panel.title, 'text-anchor="start"')
        top += self.top
        for column in range(self.panel.columns):
            yield _text(left + (column + 0.5) * self.cell_width, top - TITLE_LINE / 2, str(column), f'fill="{FAINT}"')
        for row, (name, cells) in enumerate(self.panel.rows):
            y = top + row * self.cell_height
            middle = y + self.cell_height / 2
            yield _text(left - PADDING / 2, middle, name, f'text-anchor="end" fill="{FAINT}"')
            for column, cell in enumerate(cells):
                x = left + column * self.cell_width
                yield (
                    f'<rect x="{x}" y="{y}" width="{self.cell_width}" height="{self.cell_height}" '
                    f'fill="{cell.colour}" stroke="#8c959f"/>'
                )
                for number, line in enumerate(cell.lines):
                    yield _text(x + self.cell_width / 2, middle + (number - (len(cell.lines) - 1) / 2) * LINE, line)


def _tables(panels: Sequence[Panel]) -> Iterator[_Table]:
    """Panels above one another share a margin, and with equally many columns a cell width, so that they line up."""
    for panel in panels:
        stack = [other for other in panels if other.place[1] == panel.place[1]]
        margin = _width(max((len(name) for other in stack for name, _ in other.rows), default=0)) + PADDING
        yield _Table(panel, margin, max(other.label_width for other in stack if other.columns == panel.columns))


def _edges(start: int, lengths: list[tuple[int, int]]) -> list[int]:
    """Where each row or column of panels starts, and where one more would. `lengths` are (its number, a length)."""
    count = max((number + 1 for number, _ in lengths), default=0)
    longest = (max((length + GAP for at, length in lengths if at == number), default=0) for number in range(count))
    return list(itertools.accumulate(longest, initial=start))


def render(title: str, notes: Sequence[str], panels: Sequence[Panel]) -> str:
    heading, tables = [title, *notes], list(_tables(panels))
    tops = _edges(PADDING + len(heading) * TITLE_LINE, [(table.panel.place[0], table.height) for table in tables])
    lefts = _edges(PADDING, [(table.panel.place[1], table.width) for table in tables])
    width = max(lefts[-1], _width(max(map(len, heading))) + 2 * PADDING)
    height = tops[-1] + (0 if tables else PADDING)
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="{FONT_SIZE}" text-anchor="middle" '
        f'fill="{INK}">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{width}" height="{height}" fill="{BLANK}"/>',
    ]
    for number, line in enumerate(heading):
        style = 'text-anchor="start"' + ' font-weight="bold"' * (number == 0)
        elements.append(_text(PADDING, PADDING + (number + 0.5) * TITLE_LINE, line, style))
    for table in tables:
        elements += table.elements(lefts[table.panel.place[1]], tops[table.panel.place[0]])
    return "\n".join([*elements, "</svg>\n"])
