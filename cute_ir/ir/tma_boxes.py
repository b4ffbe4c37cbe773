"""The boxes of a TMA copy, derived from the layouts of both sides.

A 128 × 64 tile of a row-major matrix has the coordinate layout (128,64):(1@0,1@1). If shared memory holds it as
(128,64):(64,1), then walking shared memory in order walks axis 1 for 64 steps and axis 0 for 128: that is the box.
Whatever does not fit one box becomes further instructions.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import cute_layout as cl
from cute_layout import Layout

from ..errors import KernelError
from ..types.arithmetic import convert
from ..types.dtypes import Int32, storage_bits
from .views import View, swizzle_period

MAX_BOX_EXTENT = 256
_CORE_ROWS = 8  # of a swizzle's pattern


class Run(NamedTuple):
    """`count` steps, each of `offset` elements in shared memory and `step` along `axis`."""

    extent: int
    offset: int
    axis: int
    step: int


def runs_of(coordinates: Layout, shared: Layout) -> list[Run]:
    """The tile's modes in the order of shared memory, merged where both sides continue."""
    coordinates = cl.composition(coordinates, Layout(shared.shape))
    offsets = cl.leaves(cl.composition(shared, Layout(coordinates.shape)).stride)
    modes = zip(cl.leaves(coordinates.shape), offsets, cl.leaves(coordinates.stride), strict=True)
    runs: list[Run] = []
    for extent, offset, step in sorted((mode for mode in modes if mode[0] > 1), key=lambda mode: mode[1]):
        if not isinstance(step, cl.ScaledBasis) or type(step.scale) is not int:
            raise KernelError(f"TMA cannot walk a tile whose coordinates are {coordinates}")
        last = runs[-1] if runs else None
        if last and (offset, step.axis, step.scale) == (last.extent * last.offset, last.axis, last.extent * last.step):
            runs[-1] = last._replace(extent=last.extent * extent)
        else:
            runs.append(Run(extent, offset, step.axis, step.scale))
    return runs


def _split(run: Run, inner: int) -> tuple[Run, Run]:
    return run._replace(extent=inner), Run(run.extent // inner, run.offset * inner, run.axis, run.step * inner)


def _box_extent(run: Run, unit: int) -> int:
    """All of the run if one box holds it. Else the most that leaves each further box at a multiple of `unit`."""
    parts = [n for n in range(1, min(run.extent, MAX_BOX_EXTENT) + 1) if run.extent % n == 0]
    return max(parts, key=lambda n: (n == run.extent or n * run.offset % unit == 0, n))


def _take_box(runs: list[Run], unit: int) -> tuple[list[Run], list[Run]]:
    box: list[Run] = []
    rest = list(runs)
    while rest and rest[0].step == 1 and rest[0].offset == math.prod(run.extent for run in box):
        if any(run.axis == rest[0].axis for run in box):
            break
        inner, outer = _split(rest[0], _box_extent(rest.pop(0), unit))
        box.append(inner)
        if outer.extent > 1:
            rest.insert(0, outer)
    return box, rest


def take_shares(runs: list[Run], shares: int) -> tuple[list[Run], list[Run]]:
    """Cuts the outermost runs that divide, so that what remains is one of `shares` equal parts."""
    rest, taken = list(runs), []
    while shares > 1:
        divisible = [index for index, run in enumerate(rest) if math.gcd(run.extent, shares) > 1]
        if not divisible:
            raise KernelError(f"this tile cannot be cut into equal parts for {shares} blocks to load")
        at = divisible[-1]
        common = math.gcd(rest[at].extent, shares)
        inner, outer = _split(rest[at], rest[at].extent // common)
        rest[at : at + 1] = [inner] if inner.extent > 1 else []
        taken.append(outer)
        shares //= common
    return rest, taken


def boxes_of(runs: list[Run], shared: View) -> tuple[list[Run], list[Run], int]:
    """One box, its repeats, and the bytes to which each must be aligned."""
    needed = swizzle_period(shared.swizzle) if shared.swizzle else 128
    return *_take_box(runs, needed * 8 // storage_bits(shared.dtype)), needed


def each_box(repeats: list[Run], axes: list[int]) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """Its offset in shared memory, and its steps along the axes."""
    boxes = []
    for digits in itertools.product(*(range(run.extent) for run in repeats)):
        steps = list(zip(digits, repeats, strict=True))
        moved = tuple(sum(digit * run.step for digit, run in steps if run.axis == axis) for axis in axes)
        boxes.append((sum(digit * run.offset for digit, run in steps), moved))
    return tuple(boxes)


def first_rows(rows: Any, coordinates: Layout, box: list[Run], cuts: list[Run]) -> tuple[Any, list[Run]]:
    """The rows of each box, and the cuts into shares, for a load of only the first `rows` of a tile."""
    most, axes = cl.size(coordinates.shape[0]), {step.axis for step in cl.leaves(coordinates.stride[0]) if step}
    shares = math.prod(cut.extent for cut in cuts if cut.axis in axes)
    if len(box) != 2 or {box[1].axis} != axes or box[1].extent * shares != most:
        raise KernelError(f"`rows` takes a tile of at most {MAX_BOX_EXTENT} rows, each of which is contiguous")
    rows, unit = convert(rows, Int32), _CORE_ROWS * shares
    if rows.divisor % unit or rows.low < unit or rows.high > most:
        raise KernelError(
            f"`rows` must be known to be a multiple of {unit}, from {unit} to the tile's {most}",
            remedy=f"Round and clamp it, as in min(max(cute.ceil_div(rows, {unit}), 1), {most // unit}) * {unit}.",
        )
    each = rows // shares
    return each, [cut._replace(step=each, offset=each * box[1].offset) if cut.axis in axes else cut for cut in cuts]
