"""A kernel's counts as rows, which the terminal and the page both show."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from .counts import Counts, KernelProfile, Line, Site, Spills, printable

COLUMNS = (
    "line",
    "operation",
    "count",
    "width",
    "sectors used/fetched",
    "conflicts/wavefronts",
    "TMA bytes",
    "async shared bytes",
    "MMA flops",
    "spills st/ld",
)
_WASTE = 1.25  # a cost above this many times the ideal is pointed out


class Row(NamedTuple):
    """`cells` are those of COLUMNS after the first."""

    line: Line
    cells: tuple[str, ...]
    is_wasteful: bool


def _ratio(part: int, whole: int) -> str:
    return f"{part:,}/{whole:,}" if whole else ""


def _cells(operation: str, width: int, counts: Counts, spills: Spills | None = None) -> tuple[str, ...]:
    return (
        operation,
        f"{counts.instructions:,}" if counts.instructions else "",
        f"{width} B" if width else "",
        _ratio(counts.used_sectors, counts.sectors),
        _ratio(counts.conflicts, counts.wavefronts),
        *(f"{number:,}" if number else "" for number in (counts.tma_bytes, counts.async_shared_bytes, counts.flops)),
        f"{spills.stored:,}/{spills.loaded:,} B" if spills and any(spills) else "",
    )


def _wastes_sectors(counts: Counts) -> bool:
    return counts.sectors > _WASTE * counts.used_sectors


def _wastes_wavefronts(counts: Counts) -> bool:
    return counts.wavefronts > _WASTE * (counts.wavefronts - counts.conflicts)


def _is_shown(site: Site, counts: Counts) -> bool:
    return counts.instructions > 0 and bool(site.width or counts.tma_bytes or counts.async_shared_bytes or counts.flops)


def rows(kernel: KernelProfile) -> list[Row]:
    """Of the instructions that move data or multiply matrices, and of the spills."""
    found = [
        Row(
            site.line, _cells(site.operation, site.width, counts), _wastes_sectors(counts) or _wastes_wavefronts(counts)
        )
        for site, counts in kernel.sites.items()
        if _is_shown(site, counts)
    ]
    found += [Row(line, _cells("spill", 0, Counts(), spills), True) for line, spills in (kernel.spills or {}).items()]
    return sorted(found)


def last_row(kernel: KernelProfile) -> tuple[str, ...]:
    spills = Spills(*map(sum, zip(*(kernel.spills or {}).values(), strict=True)))
    return _cells("all, with arithmetic", 0, kernel.total(), spills)


def instructions_by_line(kernel: KernelProfile) -> Counter[Line]:
    counted: Counter[Line] = Counter()
    for site, counts in kernel.sites.items():
        counted[site.line] += counts.instructions
    return counted


def remarks(kernel: KernelProfile) -> list[tuple[tuple[Line, ...], str]]:
    """What looks slow, with the lines that it concerns."""
    found: list[tuple[tuple[Line, ...], str]] = []
    for (line, operation, _), counts in sorted(kernel.sites.items()):
        if _wastes_sectors(counts):
            waste = f"fetches {counts.sectors / counts.used_sectors:.1f} times the sectors that it uses"
            cause = (
                "scattered, or update one address"
                if operation.startswith(("atom", "red"))
                else "scattered or unaligned"
            )
            found.append(((line,), f"{operation} {waste}: its lanes are {cause}."))
        if _wastes_wavefronts(counts):
            ways = counts.wavefronts / (counts.wavefronts - counts.conflicts)
            found.append(((line,), f"{operation} has bank conflicts, and takes {ways:.1f} times as many wavefronts."))
    return found + [(lines, text) for text, lines in kernel.advice.items()]


def title(kernel: KernelProfile) -> str:
    return f"{printable(kernel.name)}, {kernel.launches:,} launch{'es' * (kernel.launches != 1)}"


def table(kernel: KernelProfile) -> str:
    grid = [COLUMNS, *((str(row.line), *row.cells) for row in rows(kernel)), ("", *last_row(kernel))]
    columns = [(index, max(map(len, cells))) for index, cells in enumerate(zip(*grid, strict=True)) if any(cells[1:])]
    lines = [
        "  ".join(f"{cells[index]:{'<' if index < 2 else '>'}{width}}" for index, width in columns).rstrip()
        for cells in grid
    ]
    notes = [f"{', '.join(map(str, at))}{': ' * bool(at)}{printable(text)}" for at, text in remarks(kernel)]
    return "\n  ".join([f"profile of {title(kernel)}", *lines, *notes])
