"""Tensors whose elements are coordinates. Tiled like a tensor of data, one says where each element came from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import cute_layout as cl
from cute_ir.lowering.accesses import element_offsets
from cute_ir.types.dtypes import Scalar
from cute_ir.types.hints import Condition, Index
from cute_layout import IntTuple, Layout
from cute_layout.hints import Point, Shape

from .fragment import Fragment, apply
from .hints import Selection
from .tiling import Tiled, keeps_modes, normalise


class CoordTensor(Tiled):
    """Element `c` is the coordinate `first + layout(c)`."""

    def __init__(self, first: tuple[Index, ...], layout: Layout) -> None:
        self.first = first
        self._layout = layout

    def __parts__(self) -> Sequence[object]:
        return self.first, self._layout

    def __from_parts__(self, parts: Sequence[Any]) -> CoordTensor:
        return CoordTensor(*parts)

    @property
    def layout(self) -> Layout:
        return self._layout

    def _transformed(self, operation: str, argument: Any) -> CoordTensor:
        return CoordTensor(self.first, getattr(cl, operation)(self._layout, argument))

    def _regrouped(self, change: Callable[[Layout], Layout]) -> CoordTensor:
        return CoordTensor(self.first, change(self._layout))

    def _moved(self, step: Any) -> tuple[Any, ...]:
        steps = (*step, *[0] * (len(self.first) - len(step))) if isinstance(step, tuple) else (0,) * len(self.first)
        return tuple(start + moved for start, moved in zip(self.first, steps, strict=True))

    def _sliced(self, coord: IntTuple) -> CoordTensor:
        layout, step = cl.slice_and_offset(coord, self._layout)
        return CoordTensor(self._moved(step), layout)

    def _shifted(self, coord: IntTuple) -> CoordTensor:
        return CoordTensor(self._moved(self._layout(coord)), self._layout)

    @overload
    def __getitem__(self, coord: Point) -> tuple[Index, ...]: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, coord: Selection) -> CoordTensor: ...
    def __getitem__(self, coord: Selection) -> tuple[Index, ...] | CoordTensor:
        """A coordinate, or with `None` or `:` in `coord` a slice."""
        coord = self._checked(coord)
        part = self._sliced(coord)
        return part if keeps_modes(coord) else part.first

    def along(self, axis: int) -> Layout:
        """How far each element lies from the first along one axis."""

        def scale(step: Any) -> Any:
            return step.scale if isinstance(step, cl.ScaledBasis) and step.axis == axis else 0

        return Layout(self.shape, cl.map_leaves(scale, self.stride))

    def load(self) -> tuple[Fragment, ...]:
        """A fragment for each axis. It has the extent 1, and so broadcasts, in the modes that do not move that axis."""
        steps = [cl.filter_zeros(self.along(axis)) for axis in range(len(self.first))]
        return tuple(
            Fragment((first + step for step in element_offsets(layout)), layout.shape)
            for first, layout in zip(self.first, steps, strict=True)
        )

    def __repr__(self) -> str:
        return f"CoordTensor({cl.tuple_text(self.first)} o {self._layout})"


def identity_tensor(shape: Shape) -> CoordTensor:
    """The tensor whose element at each coordinate is that coordinate, flattened."""
    shape = normalise(shape)
    return CoordTensor((0,) * len(cl.leaves(shape)), cl.make_identity_layout(shape))


def all_hold(tests: Iterable[Any]) -> Condition:
    """Their conjunction: a Python bool where that is known now."""
    unknown: dict[int, Scalar] = {}
    for test in tests:
        known = test.constant if isinstance(test, Scalar) else test
        if known is None:
            unknown[test.id] = test
        elif not known:
            return False
    return functools.reduce(lambda a, b: a & b, unknown.values()) if unknown else True


def _range_of(number: Any) -> tuple[int, int]:
    return (number.low, number.high) if isinstance(number, Scalar) else (number, number)


def is_less(a: Any, b: Any) -> Condition:
    """`a < b`, as a Python bool where their ranges decide it."""
    (a_low, a_high), (b_low, b_high) = _range_of(a), _range_of(b)
    return a_high < b_low if a_high < b_low or a_low >= b_high else a < b


class Bounds:
    """Which elements of a tile lie within `extents`. Elements that must agree get the very same value."""

    def __init__(self, place: CoordTensor, extents: IntTuple) -> None:
        self.place = place
        self.room = [extent - first for extent, first in zip(cl.leaves(extents), place.first, strict=True)]
        self._tests: dict[tuple[int, str, int], Any] = {}
        self._conjunctions: dict[tuple[Any, ...], Any] = {}

    def _is_under(self, axis: int, step: Any) -> Any:
        return self._test(axis, "under", step, self.room[axis], lambda near: is_less(near, self.room[axis]))

    def _is_natural(self, axis: int, step: Any) -> Any:
        first = self.place.first[axis]
        return self._test(axis, "natural", step, first, lambda near: is_less(-1 - near, first))

    def _test(self, axis: int, side: str, step: Any, limit: Any, test: Callable[[Any], Any]) -> Any:
        """Steps between two multiples of the limit's divisor give one answer."""
        if type(step) is not int:
            return test(step)
        key = axis, side, step - step % (cl.known_divisor(limit) or 1)
        if key not in self._tests:
            self._tests[key] = test(key[2])
        return self._tests[key]

    def contains(self, steps: Sequence[Any]) -> Any:
        """Whether the element that lies so far from the first is inside."""
        tests = [side(axis, step) for side in (self._is_under, self._is_natural) for axis, step in enumerate(steps)]
        key = tuple(("value", test.id) if isinstance(test, Scalar) else test for test in tests)
        if key not in self._conjunctions:
            self._conjunctions[key] = all_hold(tests)
        return self._conjunctions[key]

    def steps(self) -> list[tuple[Any, ...]]:
        """For each element, how far it lies from the first along each axis."""
        axes = [element_offsets(self.place.along(axis)) for axis in range(len(self.room))]
        return list(zip(*axes, strict=True)) or [()]

    def mask(self) -> list[Any]:
        return list(map(self.contains, self.steps()))

    def is_full(self) -> Condition:
        tests = []
        for axis in range(len(self.room)):
            layout, low, high = self.place.along(axis), 0, 0
            for extent, step in zip(cl.leaves(layout.shape), cl.leaves(layout.stride), strict=True):
                if _range_of(step)[0] < 0:
                    reach = (extent - 1) * step
                    low, high = low + reach * is_less(reach, 0), high + reach * is_less(0, reach)
                elif _range_of(step)[1] > 0:
                    high = high + (extent - 1) * step
            tests += [self._is_under(axis, high), self._is_natural(axis, low)]
        return all_hold(tests)


def elem_less(coordinates: CoordTensor, extents: Shape) -> Fragment:
    """Whether each coordinate is less than `extents` along every axis."""
    limits = cl.leaves(normalise(extents))
    if len(limits) != len(coordinates.first):
        raise cl.LayoutError(f"{coordinates} has {len(coordinates.first)} axes, not {len(limits)}")
    tests = [values < limit for values, limit in zip(coordinates.load(), limits, strict=True)]
    return apply(lambda *each: all_hold(each), *tests).broadcast_to(coordinates.shape)
