"""What a picture holds, whatever it is drawn on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

INK = "#1f2328"
BLANK = "#ffffff"


class Cell(NamedTuple):
    lines: tuple[str, ...] = ()
    colour: str = BLANK


@dataclass(frozen=True)
class Panel:
    """A table under a title. `place` is its row and column among an SVG's panels. A summary has no cells."""

    title: str
    cells: Sequence[Sequence[Cell]] = ()
    row_names: Sequence[str] = ()
    place: tuple[int, int] = (0, 0)

    @property
    def columns(self) -> int:
        return len(self.cells[0]) if self.cells else 0

    @property
    def rows(self) -> list[tuple[str, Sequence[Cell]]]:
        return list(zip(self.row_names or map(str, range(len(self.cells))), self.cells, strict=True))

    @property
    def label_width(self) -> int:
        """Of the longest line in a cell or column number, in characters."""
        lines = (line for row in self.cells for cell in row for line in cell.lines)
        return max(map(len, (*lines, str(self.columns - 1))))

    @property
    def label_height(self) -> int:
        return max((len(cell.lines) for row in self.cells for cell in row), default=1) or 1
