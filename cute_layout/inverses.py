"""What a layout leaves out, and the ways back from its offsets: complement, inverses and common vectors."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from .basis import ScaledBasis
from .composing import composition
from .errors import LayoutError, unproved
from .hints import Shape
from .int_tuple import IntTuple, as_shape, leaves, product, tuple_text
from .integers import (
    Int,
    at_most,
    divide_up,
    equal,
    exact_quotient,
    integer_text,
    is_constant,
    known_divisor,
    multiple_text,
    multiply,
)
from .layout import Layout, Mode, is_empty, joined, leaf_modes, merged, trusted
from .structure import coalesce, size
from .swizzle import ComposedLayout, LayoutT, Swizzle, plain

_stride_of = operator.itemgetter(1)


def _ascending(modes: Sequence[Any]) -> list[Any]:
    """Modes, each a tuple that starts with extent and stride, from the smallest stride to the largest."""
    for mode in modes:
        if type(mode[1]) is not int:
            return _in_proved_order(modes)
    return sorted(modes, key=_stride_of)


def _in_proved_order(modes: Sequence[Any]) -> list[Any]:
    _refuse_coordinates(modes)
    left, ordered = list(modes), []
    while left:
        least = (i for i, mode in enumerate(left) if all(_precedes(mode, other) for other in left if other is not mode))
        if (position := next(least, None)) is None:
            raise unproved(f"the strides {tuple_text(tuple(mode[1] for mode in left))} are in a known order")
        ordered.append(left.pop(position))
    return ordered


def _precedes(mode: Any, other: Any) -> bool:
    return at_most(mode[1], other[1]) or exact_quotient(other[1], multiply(mode[0], mode[1])) is not None


def _refuse_coordinates(modes: Sequence[Any]) -> None:
    if any(type(mode[1]) is ScaledBasis for mode in modes):
        raise LayoutError("it gives coordinates, not offsets")


def _refuse_overlap(stride: Int, reach: Int) -> None:
    """A mode must start at or past the `reach` of those below it."""
    if at_most(reach, stride):
        return
    if type(stride) is int and stride < 0:
        raise LayoutError(f"the stride {stride} is negative")
    if type(stride) is type(reach) is int:
        raise LayoutError(f"its modes overlap or interleave: one has stride {stride}, within another's span of {reach}")
    raise unproved(f"the stride {integer_text(stride)} is at least {integer_text(reach)}")


def gaps_of(layout: Layout) -> tuple[list[Mode], Int, int | None]:
    """The modes that fill the spaces between a layout's own, how far they all reach, and the first offset left out."""
    spread = []
    for extent, stride in leaf_modes(layout):
        if type(extent) is int and extent <= 1:
            if not extent:
                raise LayoutError("it is empty")
        elif type(stride) is not int or stride:
            spread.append((extent, stride))
    gaps: list[Mode] = []
    reach: Int = 1
    hole = None
    for extent, stride in _ascending(spread):
        count: Int
        if type(stride) is int and type(reach) is int and stride >= reach:
            count = stride // reach
            if hole is None and stride % reach:
                hole = count * reach
        else:
            _refuse_overlap(stride, reach)
            if (count := exact_quotient(stride, reach)) is None:
                raise unproved(multiple_text(stride, reach))
        if type(count) is not int or count > 1:
            gaps.append((count, reach))
        reach = stride * extent
    return gaps, reach, hole


def _repeats(within: IntTuple, reach: Int) -> Int:
    """How many runs of `reach` cover a shape, rounding up mode by mode."""
    extents = leaves(within)
    if not all(type(number) is int for number in (reach, *extents)) or 0 in extents:
        return divide_up(product(within), reach)
    count, left = 1, reach
    for extent in extents:
        count, left = count * divide_up(extent, left), divide_up(left, extent)
    if count * reach < product(within):
        raise LayoutError(f"its span of {reach} does not divide the shape {tuple_text(within)}", index=count * reach)
    return count


def complement(layout: Layout, within: Layout | Shape | None = None) -> Layout:
    """The increasing layout of the offsets at which copies of `layout` tile memory without overlap.

    The copies cover `within`, a size or a shape, by default the layout's own cosize. Where a stride is no multiple of
    the span of the modes below it, the remainder stays uncovered.
    """
    if type(layout) is not Layout:
        plain(layout, "complement")
    if within is not None and (type(within) is not int or within < 0):
        within = as_shape(within.shape if isinstance(within, Layout) else within)
    try:
        gaps, reach, _ = gaps_of(layout)
        count = 1 if within is None else _repeats(within, reach) if type(within) is tuple else divide_up(within, reach)
    except LayoutError as error:
        raise error.within(f"{layout} has no complement") from None
    if type(count) is not int or count != 1:
        gaps.append((count, reach))
    shape, stride = joined(gaps)
    return trusted(shape, stride)


def placed_modes(layout: Layout) -> list[tuple[Int, Any, Int]]:
    """Each coalesced mode's extent and stride, and its stride among the indices."""
    modes = merged(leaf_modes(layout))
    _refuse_coordinates(modes)
    return [(*mode, product(tuple(extent for extent, _ in modes[:i]))) for i, mode in enumerate(modes)]


def _differ(a: Int, b: Int) -> bool:
    if any(type(x) is int and known_divisor(y) and x % known_divisor(y) for x, y in ((a, b), (b, a))):
        return True
    return is_constant(a, 0) or at_most(a + 1, b) or at_most(b + 1, a)


def _in_cute_order(modes: list[Any]) -> list[Any]:
    """CuTe's exchange sort is not stable, and its order decides which of two equal strides an inverse takes."""
    static = [mode for mode in modes if type(mode[1]) is int]
    for i, j in itertools.combinations(range(len(static)), 2):
        if static[j][1] < static[i][1]:
            static[i], static[j] = static[j], static[i]
    return static + [mode for mode in modes if type(mode[1]) is not int]


def contiguous_run(layout: Layout) -> tuple[list[Mode], Int, list[Any]]:
    """The inverse modes that are proved to reach the offsets 0, 1, 2 and on; how far they reach; the modes left."""
    left, run = _in_cute_order(placed_modes(layout)), []
    reach: Int = 1
    while found := [i for i, (_, stride, _) in enumerate(left) if equal(stride, reach)]:
        extent, _, place = left.pop(found[0])
        run.append((extent, place))
        reach = multiply(reach, extent)
    return merged(run), reach, left


def _through_swizzle(layout: ComposedLayout, inverse: Any) -> ComposedLayout:
    """The inverse of a swizzled layout undoes the swizzle first."""
    if not isinstance(layout.inner, Swizzle) or not is_constant(layout.offset, 0):
        raise LayoutError(f"{layout} cannot be inverted: that needs a swizzle with offset 0")
    return ComposedLayout(inverse, 0, layout.inner.compose(Layout(inverse.shape)))


def right_inverse(layout: LayoutT) -> LayoutT:
    """R with layout(R(i)) = i, over the run of offsets 0, 1, 2 and on that the layout's modes chain into."""
    if isinstance(layout, ComposedLayout):
        inverse = _through_swizzle(layout, right_inverse(layout.outer))
        count, swizzle = size(inverse), layout.inner
        assert isinstance(swizzle, Swizzle)
        lowest_source = 1 << swizzle.base + max(swizzle.shift, 0)
        if exact_quotient(count, swizzle.span) is None and not at_most(count, lowest_source):
            raise LayoutError(f"{layout} has no right inverse: the swizzle moves offsets out of its first {count}")
        return inverse
    if is_empty(leaf_modes(plain(layout, "right_inverse"))):
        return trusted(0, 0)
    try:
        run, reach, left = contiguous_run(layout)
        for _, stride, _ in left:
            if not _differ(stride, reach):
                raise unproved(f"the stride {integer_text(stride)} equals {integer_text(reach)}, or that it does not")
    except LayoutError as error:
        raise error.within(f"cannot find the right inverse of {layout}") from None
    return trusted(*joined(run))


def _left_inverse_modes(layout: Layout) -> list[Mode]:
    modes: list[Mode] = []
    extent, stride, place = 1, 1, 0  # of the mode below
    for above in _ascending(placed_modes(layout)):
        count = exact_quotient(above[1], stride)
        if type(count) is type(extent) is int and 0 <= count < extent:
            raise LayoutError(f"it is not injective: the index {above[2]} repeats an offset", index=above[2])
        _refuse_overlap(above[1], multiply(extent, stride))
        if count is None:
            if type(above[1]) is type(stride) is int:
                raise LayoutError(f"the stride {above[1]} is no multiple of the stride {stride}")
            raise unproved(multiple_text(above[1], stride))
        modes.append((count, place))
        extent, stride, place = above
    return merged([*modes, (extent, place)])


def left_inverse(layout: LayoutT) -> LayoutT:
    """R with R(layout(i)) = i. The layout must be injective, and each stride must divide the next larger."""
    if isinstance(layout, ComposedLayout):
        return _through_swizzle(layout, left_inverse(layout.outer))
    if is_empty(leaf_modes(plain(layout, "left_inverse"))):
        return trusted(0, 0)
    try:
        return trusted(*joined(_left_inverse_modes(layout)))
    except LayoutError as error:
        raise error.within(f"cannot find a left inverse of {layout}") from None


def _unswizzled(layout: Layout | ComposedLayout) -> tuple[Layout, int | None]:
    """The plain layout, and how many of its first offsets are sure to stay in order."""
    if not isinstance(layout, ComposedLayout):
        return plain(layout, "max_common_layout"), None
    outer = plain(layout.outer, "max_common_layout")
    if not isinstance(layout.inner, Swizzle):
        return outer, 1
    unit = 1 << layout.inner.base
    if not layout.inner.bits:
        return outer, None
    return outer, min(unit, known_divisor(layout.offset) & -known_divisor(layout.offset) or unit)


def max_common_layout(a: Layout | ComposedLayout, b: Layout | ComposedLayout) -> Layout:
    """The longest R proved to have a(R(i)) = b(R(i)) = i.

    A swizzled layout counts from its first offset, and R ends where the swizzle could break a run.
    """
    (a, a_limit), (b, b_limit) = _unswizzled(a), _unswizzled(b)
    if is_empty(leaf_modes(a) + leaf_modes(b)):
        return trusted(0, 0)
    limits = [limit for limit in (a_limit, b_limit) if limit]
    common: list[Mode] = []
    # Pieces of b's inverse are added for as long as `a` carries on counting.
    for extent, place in contiguous_run(b)[0]:
        taken = _steps_in_common(a, common, extent, place)
        for limit in limits:
            taken = math.gcd(known_divisor(taken), limit // size(trusted(*joined(common))))
        common.append((taken, place))
        if not equal(taken, extent):
            break
    return trusted(*joined(merged(common)))


def _steps_in_common(a: Layout, common: list[Mode], extent: Int, place: Int) -> Int:
    """How many steps of `place`, up to `extent`, continue the count that `common` began."""
    before = product(tuple(count for count, _ in common))
    candidates = [extent]
    if type(extent) is int or known_divisor(extent) > 1:
        ends = (exact_quotient(product(leaves(a.shape)[:leaf]), place) for leaf in range(len(leaves(a.shape)), 0, -1))
        candidates += [math.gcd(known_divisor(end), known_divisor(extent)) for end in ends if end is not None]
    for count in candidates:
        try:
            first = coalesce(composition(a, trusted(*joined([*common, (count, place)]))))[0]
        except LayoutError:
            continue
        if is_constant(first.stride, 1) and (steps := exact_quotient(first.shape, before)) is not None:
            return steps
    return 1


def max_common_vector(a: Layout | ComposedLayout, b: Layout | ComposedLayout) -> int:
    """How many elements, from the first on, are contiguous in both layouts. See `widest_vector` for a whole copy."""
    return size(max_common_layout(a, b))


def nullspace(layout: Layout) -> Layout:
    """The indices that the modes of stride 0 run through, all of which have offset 0."""
    indices = leaf_modes(Layout(plain(layout, "nullspace").shape))
    return trusted(*joined([mode for mode, d in zip(indices, leaves(layout.stride), strict=True) if is_constant(d, 0)]))
