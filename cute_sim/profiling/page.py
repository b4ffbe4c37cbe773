"""One HTML page: for each kernel its advice, its counts, the picture of its barriers and its source."""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from .counts import KernelProfile, Line
from .picture import picture
from .table import COLUMNS, Row, instructions_by_line, last_row, remarks, rows, title

_CONTEXT = 3  # lines of source on either side of those that ran
_STYLE = """
:root { color-scheme: light dark; --ink: #1d2329; --paper: #fff; --band: #f2f4f6; --rule: #c9d0d6; --dim: #66717b;
  --signal: #1f7a5c; --wait: #c2410c; --waste: #fde5d8; --heat: #bfdcf5 }
@media (prefers-color-scheme: dark) { :root { --ink: #e3e7eb; --paper: #15191d; --band: #1f252b; --rule: #3d464f;
  --dim: #97a2ac; --signal: #52c79f; --wait: #fb923c; --waste: #4a2817; --heat: #24496b } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); margin: 2em }
h2 { border-top: 1px solid var(--rule); padding-top: 1em; overflow-wrap: anywhere } p, li { max-width: 70em }
a { color: inherit } .wide { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 1px 10px; text-align: right; white-space: pre; vertical-align: top }
th, .counts tr:last-child td { border: solid var(--rule); border-width: 1px 0 }
.counts :is(td, th):nth-child(-n+2), .source :is(td, th):nth-child(n+3) { text-align: left }
.source td { font: 12px/1.5 ui-monospace, monospace } .source td:is(:first-child, :last-child) { color: var(--dim) }
.waste { background: var(--waste) } :target { outline: 2px solid var(--wait) }
svg text { font: 12px system-ui, sans-serif; fill: var(--ink) } svg .bold { font-weight: 600 }
.band { fill: var(--band) } .lane { stroke: var(--rule) } .link { stroke: var(--signal); stroke-width: 1.5 }
.signal { fill: var(--paper); stroke: var(--signal); stroke-width: 2 } .head { fill: var(--signal) }
.wait { fill: var(--wait) }
"""
_LEGEND = (
    "Counted in the simulator, with no time measured. A count is one warp's execution of one PTX instruction, and the "
    "width is each lane's bytes. A sector is 32 bytes of global memory. A wavefront is one pass through the banks of "
    "shared memory, and conflicts are the passes beyond the fewest. Async shared bytes are those that TMA and "
    "MMAs move in shared memory. Spills are bytes of one thread's machine code."
)


def _tagged(tag: str, cells: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)


class _Section:
    """The part of the page for one kernel."""

    def __init__(self, kernel: KernelProfile, number: int) -> None:
        self.kernel, self.number, self.rows = kernel, number, rows(kernel)
        self.instructions = instructions_by_line(kernel)
        self.lines = sorted({*self.instructions, *(row.line for row in self.rows)})
        self.files = list(dict.fromkeys(line.file for line in self.lines))

    def _anchor(self, line: Line) -> str:
        return f"k{self.number}f{self.files.index(line.file)}l{line.number}"

    def _link(self, line: Line) -> str:
        return f'<a href="#{self._anchor(line)}">{escape(str(line))}</a>'

    def _counts(self) -> Iterator[str]:
        yield f'<div class="wide"><table class="counts"><tr>{_tagged("th", COLUMNS)}</tr>'
        for row in self.rows:
            cells = f"<td>{self._link(row.line)}</td>{_tagged('td', row.cells)}"
            yield f'<tr class="{"waste" * row.is_wasteful}">{cells}</tr>'
        yield f"<tr>{_tagged('td', ('', *last_row(self.kernel)))}</tr></table></div>"

    def _source(self, file: str) -> Iterator[str]:
        text = linecache.getlines(file) if file else self.kernel.ptx.split("\n")
        ran = {line.number for line in self.lines if line.file == file}
        near = {number + step for number in ran for step in range(-_CONTEXT, _CONTEXT + 1)}
        shown, most = sorted(ran | near.intersection(range(1, len(text) + 1))), max(1, *self.instructions.values())
        by_line = {line: list(some) for line, some in itertools.groupby(self.rows, lambda row: row.line)}
        yield f"<h3>{escape(file or 'PTX')}{'' if text else ' (not found)'}</h3>"
        yield f'<div class="wide"><table class="source"><tr>{_tagged("th", ("line", "count", "source", "costs"))}</tr>'
        for previous, number in itertools.pairwise([shown[0] - 1, *shown]):
            line = Line(file, number)
            own, count = by_line.get(line, []), self.instructions[line]
            if number > previous + 1:
                yield "<tr><td>⋮</td></tr>"
            share = f"{100 * count / most:.0f}%"
            heat = f'style="background: linear-gradient(to left, var(--heat) {share}, transparent {share})"'
            cells = text[number - 1].rstrip() if number <= len(text) else "", "\n".join(map(_summary, own))
            yield (
                f'<tr id="{self._anchor(line)}" class="{"waste" * any(row.is_wasteful for row in own)}">'
                f"<td>{number}</td>{f'<td {heat}>{count:,}' if count else '<td>'}</td>{_tagged('td', cells)}</tr>"
            )
        yield "</table></div>"

    def parts(self) -> Iterator[str]:
        yield f"<h2>{escape(title(self.kernel))}</h2><ul>"
        for lines, text in remarks(self.kernel):
            yield f"<li>{', '.join(map(self._link, lines))}{': ' * bool(lines)}{escape(text)}</li>"
        yield "</ul>"
        yield from self._counts()
        if self.kernel.barriers:
            yield f'<h3>Which warps wait on which barriers</h3><div class="wide">{picture(self.kernel.barriers)}</div>'
        for file in self.files:
            yield from self._source(file)


def _summary(row: Row) -> str:
    operation, _, width, *figures = row.cells
    named = (f"{name} {figure}" for name, figure in zip(COLUMNS[4:], figures, strict=True) if figure)
    return ", ".join([f"{operation} {width}".strip(), *named])


def page(kernels: Sequence[KernelProfile]) -> str:
    names = ", ".join(dict.fromkeys(kernel.name for kernel in kernels)) or "no kernel"
    head = f'<meta charset="utf-8"><title>Profile of {escape(names)}</title><style>{_STYLE}</style>'
    sections = (part for number, kernel in enumerate(kernels) for part in _Section(kernel, number).parts())
    return "\n".join([f'<!doctype html><html lang="en">{head}<h1>Profile</h1><p>{_LEGEND}</p>', *sections, "</html>\n"])
