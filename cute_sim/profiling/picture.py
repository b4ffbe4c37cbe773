"""Who waits for whom, as SVG: a column for each set of warps that act alike, and a row for each barrier."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from typing import NamedTuple

from .counts import BarrierUse, Line, Role

_ROW, _COLUMN, _CHARACTER, _HEAD, _APART = 30, 130, 7, 34, 16  # pixels
_MARKS: dict[Role, tuple[str, str]] = {
    "arrives": ("arrives", '<circle r="5" class="signal"/>'),
    "copies": ("its copy completes", '<path d="M0-7 7 0 0 7-7 0z" class="signal"/>'),
    "commits": ("its MMAs complete", '<rect x="-5" y="-5" width="10" height="10" class="signal"/>'),
    "waits": ("waits", '<circle r="6" class="wait"/>'),
}
_NUMBERED = re.compile(r"(`.*`|barrier )\[?(\d+)\]?")


class Ring(NamedTuple):
    """Barriers that the same warps use in the same way, such as those of a pipeline's stages."""

    name: str
    use: BarrierUse


def _spans(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{span[0]}–{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def _split(name: str) -> tuple[bool, str, int]:
    """In the picture's order: mbarriers by name and index, and then the block's barriers by number."""
    found = _NUMBERED.fullmatch(name)
    stem, number = (found[1], int(found[2])) if found else (name, -1)
    return not stem.startswith("`"), stem, number


def _are_alike(first: BarrierUse, second: BarrierUse) -> bool:
    """Another compiler's rings all have one name, and differ only in the lines that wait for them."""
    waits = [{line for role, line in use.lines if role == "waits"} for use in (first, second)]
    return first.counts.keys() == second.counts.keys() and (waits[0] == waits[1] or bool(waits[0] & waits[1]))


def rings(barriers: Mapping[str, BarrierUse]) -> list[Ring]:
    groups: list[tuple[str, list[int], BarrierUse]] = []
    for name in sorted(barriers, key=_split):
        (_, stem, number), use = _split(name), barriers[name]
        alike = (group for group in groups if group[0] == stem != "barrier " and _are_alike(group[2], use))
        if (group := next(alike, None)) is None:
            groups.append(group := (stem, [], BarrierUse()))
        group[1].append(number)
        group[2].counts.update(use.counts)
        group[2].lines |= use.lines
    return [Ring(_name(stem, numbers), use) for stem, numbers, use in groups]


def _name(stem: str, numbers: list[int]) -> str:
    suffix = "" if numbers == [-1] else f"[{_spans(numbers)}]" if stem.startswith("`") else _spans(numbers)
    return stem.replace("`", "") + suffix


def teams(all_rings: list[Ring]) -> list[list[int]]:
    """The warps of a block, gathered by the barriers that they use and how."""
    habits: dict[int, set[tuple[int, Role]]] = {}
    for row, ring in enumerate(all_rings):
        for role, warp in ring.use.counts:
            habits.setdefault(warp, set()).add((row, role))
    alike: dict[frozenset[tuple[int, Role]], list[int]] = {}
    for warp in sorted(habits):
        alike.setdefault(frozenset(habits[warp]), []).append(warp)
    return list(alike.values())


def _mark(role: Role, x: float, y: float, hint: str = "") -> str:
    return f'<g transform="translate({x:g} {y:g})"><title>{escape(hint)}</title>{_MARKS[role][1]}</g>'


def _places(use: BarrierUse, role: Role) -> str:
    lines: list[Line] = sorted(line for each, line in use.lines if each == role)
    by_file = itertools.groupby(lines, lambda line: line.file)
    return "; ".join(", ".join([str(first), *(str(line.number) for line in rest)]) for _, (first, *rest) in by_file)


def _row(ring: Ring, columns: list[tuple[float, list[int]]], y: float) -> Iterator[str]:
    marks: list[tuple[float, Role, int]] = []
    for x, warps in columns:
        roles = [role for role in _MARKS if (role, warps[0]) in ring.use.counts]
        for place, role in enumerate(roles):
            count = sum(ring.use.counts[role, warp] for warp in warps)
            marks.append((x + _APART * (place - (len(roles) - 1) / 2), role, count))
    yield f'<path d="M{marks[0][0]:g} {y:g}H{marks[-1][0]:g}" class="link"/>'
    signals = [x for x, role, _ in marks if role != "waits"]
    for x, warps in columns:
        for side in (-1, 1) if ("waits", warps[0]) in ring.use.counts else ():
            if any((other - x) * side > _COLUMN / 2 for other in signals):
                yield f'<path d="M{x + side * 18:g} {y:g}l{side * 10} -5v10z" class="head"/>'
    for x, role, count in marks:
        yield _mark(role, x, y, f"{_MARKS[role][0]} {count:,} times, at {_places(ring.use, role)}")


def picture(barriers: Mapping[str, BarrierUse]) -> str:
    all_rings = rings(barriers)
    left = _CHARACTER * max(len(ring.name) for ring in all_rings) + 16
    columns = [(left + _COLUMN * (index + 0.5), warps) for index, warps in enumerate(teams(all_rings))]
    right, bottom = left + _COLUMN * len(columns), _HEAD + _ROW * len(all_rings)
    waits = [_places(ring.use, "waits") or "nobody waits" for ring in all_rings]
    width = max(right + _CHARACTER * max(map(len, waits)) + 16, 150 * len(_MARKS))
    parts = [f'<text x="{right + 8}" y="20" class="bold">waits at</text>']
    for x, warps in columns:
        label = f"warp{'s' * (len(warps) > 1)} {_spans(warps)}"
        parts.append(f'<text x="{x:g}" y="20" text-anchor="middle" class="bold">{label}</text>')
        parts.append(f'<path d="M{x:g} {_HEAD - 6}V{bottom}" class="lane"/>')
    for row, (ring, where) in enumerate(zip(all_rings, waits, strict=True)):
        y = _HEAD + _ROW * (row + 0.5)
        if row % 2 == 0:
            parts.insert(0, f'<rect y="{y - _ROW / 2:g}" width="{width}" height="{_ROW}" class="band"/>')
        parts.append(f'<text x="8" y="{y + 4:g}">{escape(ring.name)}</text>')
        parts.append(f'<text x="{right + 8}" y="{y + 4:g}">{escape(where)}</text>')
        parts += _row(ring, columns, y)
    for index, (role, (meaning, _)) in enumerate(_MARKS.items()):
        parts.append(_mark(role, 14 + 150 * index, bottom + 20))
        parts.append(f'<text x="{28 + 150 * index}" y="{bottom + 24}">{meaning}</text>')
    size = f'width="{width}" height="{bottom + 36}"'
    return "\n".join([f'<svg {size} role="img" aria-label="Which warps wait on which barriers">', *parts, "</svg>"])
