"""From an offset back to the coordinate that has it.

(2,4):(4,1)     offset 6 = 1 × 4 + 2 × 1     coordinate (1,2)     index 1 + 2 × 2 = 5

CuTe takes each digit as offset / stride % extent, which is right for compact layouts only. Here that is the first
guess. For static integers it is checked, and where it fails the coordinate is searched for.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import cast, overload

from .basis import ScaledBasis
from .errors import LayoutError, unproved
from .hints import Coord, IntLike, IntOrTuple, NestedInts, Shape, Stride
from .int_tuple import (
    IntTuple,
    as_coordinate,
    as_shape,
    as_stride,
    compact_strides,
    digits_of,
    offset_of,
    tuple_text,
    unflatten,
)
from .integers import Int, as_integer, at_most, is_constant, natural_divmod
from .inverses import contiguous_run
from .layout import Layout, Mode, is_empty, joined, leaf_modes, trusted
from .search import SEARCH_LIMIT
from .structure import is_static, size
from .swizzle import AnyLayout, ComposedLayout, Swizzle, plain


def _moves(mode: Mode) -> bool:
    return not is_constant(mode[0], 1) and not is_constant(mode[1], 0)


def _searched(modes: Sequence[tuple[int, int]], offset: int) -> list[int] | None:
    """Digit by digit from the largest stride down, trying those that leave a rest which the others can reach."""
    order = sorted(range(len(modes)), key=lambda leaf: abs(modes[leaf][1]))
    steps = [(modes[leaf][0], abs(modes[leaf][1])) for leaf in order]
    reaches = list(itertools.accumulate(((extent - 1) * step for extent, step in steps), initial=0))
    divisors = list(itertools.accumulate((step for _, step in steps), math.gcd, initial=0))

    def choices(level: int, rest: int) -> Iterator[tuple[int, int]]:
        extent, step = steps[level]
        first, last = max(-((reaches[level] - rest) // step), 0), min(rest // step, extent - 1)
        if rest % divisors[level + 1]:
            return iter(())
        period = divisors[level] // divisors[level + 1] or 1  # of the digits that leave a multiple of their divisor
        residue = rest // divisors[level + 1] * pow(step // divisors[level + 1], -1, period)
        return ((digit, rest - digit * step) for digit in range(first + (residue - first) % period, last + 1, period))

    # A mode of negative stride is counted from its far end.
    start = offset - sum((extent - 1) * stride for extent, stride in modes if stride < 0)
    pending, digits = [choices(len(modes) - 1, start)], [0] * len(modes)
    for _ in range(SEARCH_LIMIT):
        level = len(modes) - len(pending)
        if (choice := next(pending[-1], None)) is None:
            pending.pop()
            if not pending:
                return None
            continue
        extent, stride = modes[order[level]]
        digits[order[level]] = choice[0] if stride > 0 else extent - 1 - choice[0]
        if not level:
            return digits
        pending.append(choices(level - 1, choice[1]))
    raise LayoutError(f"its modes interleave, and the search gave up at its limit of {SEARCH_LIMIT} steps")


def _digits(modes: Sequence[Mode], offset: Int) -> list[Int]:
    """Of modes that all move."""
    compact = trusted(*joined(modes))
    if is_static(compact) and type(offset) is int:
        guess = [offset // stride % extent for extent, stride in modes]
        if sum(digit * stride for digit, (_, stride) in zip(guess, modes, strict=True)) == offset:
            return guess
        if not modes or (found := _searched(modes, offset)) is None:
            raise LayoutError("it is none of the layout's offsets")
        return found
    if contiguous_run(compact)[2]:
        raise unproved("the layout is compact")
    if at_most(offset, -1) or at_most(size(compact), offset):
        raise LayoutError("it is none of the layout's offsets")
    return [natural_divmod(natural_divmod(offset, stride)[0], extent)[1] for extent, stride in modes]


def _hier_coord(layout: AnyLayout, offset: Int) -> IntTuple:
    if isinstance(layout, ComposedLayout):
        inner = layout.inner
        before = inner(offset) if isinstance(inner, Swizzle) else get_1d_coord(inner, offset)
        return _hier_coord(layout.outer, before - layout.offset)
    modes = leaf_modes(plain(layout, "get_hier_coord"))
    if is_empty(modes):
        raise LayoutError("the layout is empty")
    if any(type(stride) is ScaledBasis for _, stride in modes):
        raise LayoutError("the layout gives coordinates, not offsets")
    digits = iter(_digits([mode for mode in modes if _moves(mode)], offset))
    return unflatten((next(digits) if _moves(mode) else 0 for mode in modes), layout.shape)


def get_hier_coord(layout: AnyLayout, idx: IntLike) -> IntOrTuple:
    """A coordinate c with layout(c) = idx, nested like the shape. An offset that the layout lacks is refused.

    With a symbol or a run-time integer the layout must be proved compact, and `idx` counts modulo its cosize.
    """
    offset = as_integer(idx, "an offset")
    try:
        return cast(IntOrTuple, _hier_coord(layout, offset))
    except LayoutError as error:
        raise error.within(f"cannot find the coordinate of {tuple_text(offset)} in {layout}") from None


def get_flat_coord(layout: AnyLayout, idx: IntLike) -> tuple[int, ...]:
    """Like `get_hier_coord`, with one integer for each mode."""
    coord = get_hier_coord(layout, idx)
    return tuple(map(offset_of, coord, layout.shape)) if type(coord) is tuple else (coord,)


def get_1d_coord(layout: AnyLayout, idx: IntLike) -> int:
    """Like `get_hier_coord`, as one index."""
    index: int = offset_of(get_hier_coord(layout, idx), layout.shape)
    return index


def _with_strides(index: IntTuple, shape: IntTuple, stride: IntTuple) -> IntTuple:
    if type(index) is not tuple:
        is_first_stride = type(shape) is tuple and type(stride) is not tuple
        return get_hier_coord(Layout(shape, compact_strides(shape, stride) if is_first_stride else stride), index)
    if not all(type(part) is tuple and len(part) == len(index) for part in (shape, stride)):
        raise LayoutError(f"the offsets {tuple_text(index)} do not fit {tuple_text(shape)}:{tuple_text(stride)}")
    return tuple(map(_with_strides, index, shape, stride))


@overload
def idx2crd(index: Coord, shape: tuple[IntLike, ...], stride: Stride | None = None) -> tuple[int, ...]: ...
@overload
def idx2crd(index: Coord, shape: Shape, stride: Stride | None = None) -> NestedInts: ...
def idx2crd(index: Coord, shape: Shape, stride: Stride | None = None) -> IntTuple:
    """The coordinate of an index, nested like `shape`. An index past the end runs on along the last leaf.

    With a stride it is the coordinate of an offset, as `get_hier_coord` finds it; a tuple has an offset for each mode.
    """
    extents, point = as_shape(shape), as_coordinate(index)
    if stride is None:
        return unflatten(digits_of(point, extents), extents)
    return _with_strides(point, extents, as_stride(stride))


def crd2idx(coord: Coord, shape: Shape | AnyLayout, stride: Stride | None = None) -> IntOrTuple:
    """The offset of a coordinate, in a layout or in a shape with the given strides (column-major by default)."""
    if callable(shape) and hasattr(shape, "shape"):
        return cast(IntOrTuple, shape(coord))
    return cast(IntOrTuple, offset_of(coord, cast(Shape, shape), stride))
