"""What a picture holds, whatever it is drawn on."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import LayoutError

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


@dataclass(frozen=True, repr=False)
class Picture:
    """Shows itself in a notebook and under `rich.print`; `print` gives it without colour."""

    title: str
    panels: Sequence[Panel] = ()
    notes: Sequence[str] = ()

    def svg(self) -> str:
        from .svg import render

        return render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an SVG file."""
        if Path(path).suffix.lower() != ".svg":
            raise LayoutError(f"a picture is saved as SVG, so its name must end in .svg, unlike {os.fspath(path)!r}")
        Path(path).write_text(self.svg(), encoding="utf-8")

    def show(self) -> None:
        """Prints it in the terminal, in colour."""
        from rich.console import Console

        Console().print(self)

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from .terminal import render

        return render(self, options.max_width)

    def _repr_svg_(self) -> str:
        return self.svg()

    def __repr__(self) -> str:
        from .terminal import render

        return "\n".join(line.plain.rstrip() for line in render(self, 120))
