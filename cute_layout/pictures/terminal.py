"""A picture as lines of coloured text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.text import Text

from .panels import BLANK, INK, Panel


def _table(panel: Panel, width: int) -> Iterator[Text]:
    """Columns that do not fit the width go on below."""
    margin, label, height = max(len(name) for name, _ in panel.rows), panel.label_width, panel.label_height
    fitting = max((width - margin - 1) // (label + 2), 1)
    per_band = panel.columns if fitting >= panel.columns else 1 << fitting.bit_length() - 1
    for first in range(0, panel.columns, per_band):
        band = range(first, min(first + per_band, panel.columns))
        if first:
            yield Text()
        yield Text(" " * (margin + 1) + "".join(f" {column:>{label}} " for column in band), "dim")
        for name, cells in panel.rows:
            for number in range(height):
                line = Text.assemble((f"{'' if number else name:>{margin}} ", "dim"))
                for cell in cells[band.start : band.stop]:
                    text = cell.lines[number] if number < len(cell.lines) else ""
                    line.append(f" {text:>{label}} ", None if cell.colour == BLANK else f"{INK} on {cell.colour}")
                yield line


def render(title: str, notes: Sequence[str], panels: Sequence[Panel], width: int) -> Iterator[Text]:
    yield Text(title, "bold")
    yield from map(Text, notes)
    for panel in panels:
        if panel.title:
            yield from (Text(), Text(panel.title))
        if panel.columns:
            yield from _table(panel, width)
