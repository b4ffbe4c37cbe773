"""Composition: R(i) = A(B(i)), with a shape that refines B's.

Read an index of A as digits, one for each mode. A leaf of B walks through those digits:

    A = (4,6):(1,10)    leaf 6:2    index  0  2  4  6  8 10
                                    digits (0,0) (2,0) (0,1) (2,1) (0,2) (2,2)    R = (2,3):(2,10)

Each leaf is composed alone. The parts add up to A(B(i)) provided that no sum of digits carries, which is checked from
the largest digit that each leaf can reach. Where divisibility does not show this, `search` decides.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, overload

from .basis import ScaledBasis
from .errors import LayoutError, unproved
from .hints import Shape
from .int_tuple import IntTuple, as_shape, product
from .integers import Int, at_most, exact_quotient, integer_text, is_constant, multiple_text, multiply
from .layout import (
    Layout,
    Mode,
    Operations,
    Tiler,
    concatenated,
    is_empty,
    joined,
    leaf_modes,
    merged,
    side_by_side,
    trusted,
)
from .search import search
from .structure import by_mode
from .swizzle import AnyLayout, ComposedLayout, Swizzle, on_domain, plain


def _fits(count: Int, step: Int, extent: Int) -> bool:
    """Whether `count` steps stay within `extent`."""
    if type(count) is type(step) is type(extent) is int:
        return bool((count - 1) * step < extent)
    span = multiply(count, step)
    return exact_quotient(extent, span) is not None or at_most(span - step + 1, extent)


def _walk(modes: Sequence[Mode], count: Int, step: Int, visits: dict[int, list[Mode]]) -> list[Mode] | str:
    """The modes of A ∘ count:step, or the assumption that is missing. `visits` collects its steps within each mode."""
    pieces = []
    for position in range(len(modes) - 1):
        extent, stride = modes[position]
        skipped = exact_quotient(step, extent)
        if skipped is not None:
            step = skipped
            continue
        if not at_most(0, step):
            return f"the stride {integer_text(step)} is not negative"
        if _fits(count, step, extent):
            visits.setdefault(position, []).append((count, step))
            pieces.append((count, multiply(stride, step)))
            return pieces
        taken = exact_quotient(extent, step)
        if taken is None:
            static_extent = type(extent) is int and type(step) is not int
            return multiple_text(step, extent) if static_extent else multiple_text(extent, multiply(count, step))
        left = exact_quotient(count, taken)
        if left is None:
            return multiple_text(taken, count) if type(count) is int else multiple_text(count, taken)
        visits.setdefault(position, []).append((taken, step))
        pieces.append((taken, multiply(stride, step)))
        count, step = left, 1
    pieces.append((count, multiply(modes[-1][1], step)))
    return pieces


def _never_carry(visits: list[Mode], extent: Int) -> bool:
    """Whether the sum of one step from each visit stays within `extent`."""
    if at_most(1 + sum([multiply(count - 1, step) for count, step in visits]), extent):
        return True
    # Bounds say little of run-time values, but the visits may nest like digits.
    spans = [(multiply(count, step), step) for count, step in visits]
    return all(exact_quotient(extent, span) is not None for span, _ in spans) and all(
        exact_quotient(step, other_span) is not None or exact_quotient(other_step, span) is not None
        for (span, step), (other_span, other_step) in itertools.combinations(spans, 2)
    )


def _unused_stride(modes: Sequence[Mode], step: Int) -> Any:
    """The stride that CuTe computes for an extent of 1. Any would be right."""
    for extent, _ in modes[:-1]:
        if type(step) is not int or type(extent) is not int or not extent:
            return 0
        step = -(-step // extent) if step > 0 else step // extent
    return multiply(modes[-1][1], step)


def _searched(modes: Sequence[Mode], leaves: Sequence[Mode], assumption: str) -> list[list[Mode]]:
    inner = tuple(extent for extent, _ in modes[:-1])
    if not all(type(extent) is int for extent in inner):
        raise unproved(assumption)
    if 0 in inner:
        raise LayoutError("the first layout is empty")
    # A leaf that skips every inner mode cannot carry, so it may be dynamic or negative.
    skips = [0 if is_constant(count, 1) else exact_quotient(step, product(inner)) for count, step in leaves]
    walking = [
        (count, step) if skip is None else (count if type(count) is int else 1, 0)
        for (count, step), skip in zip(leaves, skips, strict=True)
    ]
    if not all(type(count) is type(step) is int for count, step in walking):
        raise unproved(assumption)
    for position, (count, step) in enumerate(walking):
        if step < 0:
            index = product(tuple(count for count, _ in walking[:position]))
            raise LayoutError(f"at index {index} the mode {count}:{step} gives a negative index", index=index)
    return [
        pieces if skip is None else [(count, multiply(modes[-1][1], skip))]
        for (count, _), skip, pieces in zip(leaves, skips, search(modes, walking), strict=True)
    ]


def compose_modes(modes: Sequence[Mode], leaves: Sequence[Mode], reachable: int | None = None) -> list[Mode]:
    """For each leaf of B, its shape and stride in A ∘ B. `modes` are A's, merged.

    With `reachable`, only so many of A's modes are used, and the last of those runs on past its extent.
    """
    if len(modes) == 1:  # a single mode is linear
        stride = modes[0][1]
        return [(count, multiply(stride, step)) for count, step in leaves]
    used = modes if reachable is None else modes[:reachable]
    visits: dict[int, list[Mode]] = {}
    parts: list[Mode] = []
    missing = None
    for count, step in leaves:
        if type(step) is int and step == 0:
            parts.append((count, 0))
        elif type(count) is int and count <= 1:
            parts.append((count, _unused_stride(modes, step)))
        elif type(pieces := _walk(used, count, step, visits)) is list:
            parts.append(joined(pieces))
        else:
            parts.append((count, 0))
            missing = missing or str(pieces)
    for position, visitors in visits.items():
        if len(visitors) > 1 and not missing and not _never_carry(visitors, used[position][0]):
            reach = 1 + sum(multiply(count - 1, step) for count, step in visitors)
            missing = f"{integer_text(reach)} is at most {integer_text(used[position][0])}"
    if missing is None or is_empty(leaves):
        return parts
    found = _searched(used, leaves, missing)
    return [
        part if is_constant(count, 1) else joined(pieces)
        for (count, _), part, pieces in zip(leaves, parts, found, strict=True)
    ]


def compose_leaves(a: Layout, leaves: Sequence[Mode]) -> list[Mode]:
    """Like `compose_modes`. A leaf with a coordinate stride is composed with the mode of `a` that it names."""
    for _, step in leaves:
        if type(step) is ScaledBasis:
            return _compose_by_axis(a, leaves)
    return compose_modes(running_modes(a), leaves)


def running_modes(layout: Layout) -> list[Mode]:
    """Its merged modes, the last of which is the one that an index past the end runs on along."""
    if type(layout.shape) is not tuple:
        return [(layout.shape, layout.stride)]
    return merged(leaf_modes(layout), keep_last=True) or [(1, 0)]


def _compose_by_axis(a: Layout, leaves: Sequence[Mode]) -> list[Mode]:
    if any(type(step) is not ScaledBasis and not (is_constant(step, 0) or is_constant(n, 1)) for n, step in leaves):
        raise LayoutError("the second layout mixes coordinate strides with plain ones")
    parts: list[Mode] = [(count, 0) for count, _ in leaves]
    for axis in sorted({step.axis for _, step in leaves if type(step) is ScaledBasis}):
        along = {i: step.scale for i, (_, step) in enumerate(leaves) if type(step) is ScaledBasis and step.axis == axis}
        composed = compose_leaves(a[axis], [(count, along.get(i, 0)) for i, (count, _) in enumerate(leaves)])
        for i in along:
            parts[i] = composed[i]
    return parts


def nested_like(profile: IntTuple, parts: Iterator[Mode]) -> Mode:
    """A shape and a stride with the next of `parts` in place of each leaf of `profile`."""
    if type(profile) is not tuple:
        return next(parts)
    return side_by_side([nested_like(item, parts) if type(item) is tuple else next(parts) for item in profile])


def _compose(a: Layout, b: Any) -> Layout:
    if type(b) is not Layout:
        if b is None:
            return a
        if isinstance(b, tuple | list):
            return concatenated(by_mode(_compose, a, b)[: len(b)])
        b = plain(b, "a by-mode tiler") if isinstance(b, Operations | str) else Layout(b, 1)
    try:
        parts = compose_leaves(a, leaf_modes(b))
    except LayoutError as error:
        raise error.within(f"cannot compose {a} with {b}") from None
    shape, stride = nested_like(b.shape, iter(parts)) if type(b.shape) is tuple else parts[0]
    return trusted(shape, stride)


@overload
def composition(a: Layout, b: Tiler) -> Layout: ...
@overload
def composition(a: Layout, b: ComposedLayout | Swizzle) -> ComposedLayout: ...
@overload
def composition(a: ComposedLayout | Swizzle, b: Tiler | ComposedLayout | Swizzle) -> ComposedLayout: ...
def composition(a: Layout | ComposedLayout | Swizzle, b: Tiler | ComposedLayout | Swizzle) -> Layout | ComposedLayout:
    """R with R(i) = a(b(i)), whose shape refines b's. If there is no such layout, it is refused.

    An integer n means n:1. A tuple composes mode by mode, where None keeps a mode and modes past its end are dropped.
    With a swizzle on either side, the result is a ComposedLayout.
    """
    if type(a) is Layout and type(b) is Layout:
        return _compose(a, b)
    if isinstance(a, Swizzle):
        return ComposedLayout(a, 0, b if isinstance(b, AnyLayout) else Layout(as_shape(b)))
    if isinstance(a, ComposedLayout):
        return a.over(composition(a.outer, b))
    a = plain(a, "composition")
    if isinstance(b, Swizzle):
        b = b.compose(Layout(a.shape))
    return ComposedLayout(a, 0, b) if isinstance(b, ComposedLayout) else _compose(a, b)


@on_domain
def with_shape(layout: Layout, shape: Shape) -> Layout:
    """The same values in the same order, under another shape."""
    return _compose(layout, Layout(shape))
