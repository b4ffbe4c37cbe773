"""A layout: a function from coordinates to offsets, given by a shape and a stride."""

from __future__ import annotations

import ast
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from .basis import ScaledBasis
from .errors import LayoutError
from .int_tuple import IntTuple, compact_strides, congruent, idx2crd, leaves, map_leaves, product, tuple_text, unflatten
from .integers import Int, identity_of, multiply


@dataclass(frozen=True, eq=False, repr=False)
class Layout:
    shape: IntTuple
    stride: IntTuple = None

    def __post_init__(self) -> None:
        if self.stride is None:
            object.__setattr__(self, "stride", compact_strides(self.shape))
        elif not congruent(self.shape, self.stride):
            raise LayoutError(f"the shape and stride of {self} are not nested alike")

    @staticmethod
    def parse(text: str) -> Layout:
        try:
            return Layout(*(ast.literal_eval(re.sub(r"(?<=[\d)])\)", ",)", half)) for half in text.split(":")))
        except (SyntaxError, TypeError, ValueError):
            raise LayoutError(f"{text!r} is not a layout") from None

    def __call__(self, *coord: IntTuple) -> Any:
        digits = leaves(idx2crd(coord[0] if len(coord) == 1 else coord, self.shape))
        offset: Int = 0
        axes: dict[int, Int] = {}
        for digit, stride in zip(digits, leaves(self.stride), strict=True):
            if isinstance(stride, ScaledBasis):
                axes[stride.axis] = axes.get(stride.axis, 0) + multiply(digit, stride.scale)
            else:
                offset = offset + multiply(digit, stride)
        return tuple(axes.get(axis, 0) for axis in range(max(axes) + 1)) if axes else offset

    def __getitem__(self, mode: int) -> Layout:
        return list(self)[mode]

    def __iter__(self) -> Iterator[Layout]:
        return map(Layout, self.shape, self.stride) if type(self.shape) is tuple else iter([self])

    def _key(self) -> Hashable:
        return map_leaves(identity_of, self.shape), map_leaves(identity_of, self.stride)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        return f"{tuple_text(self.shape)}:{tuple_text(self.stride)}"

    def __repr__(self) -> str:
        return f"Layout({self.shape!r}, {self.stride!r})"

    def compose(self, other: Any) -> Layout:
        from .algebra import composition

        return composition(self, other)


def make_layout(*modes: Layout) -> Layout:
    """The layout whose modes are the given layouts."""
    return Layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))


def make_identity_layout(shape: IntTuple) -> Layout:
    """The layout that maps a coordinate of a flat shape to itself."""
    return Layout(shape, unflatten((ScaledBasis(1, axis) for axis in range(len(leaves(shape)))), shape))


def make_ordered_layout(shape: IntTuple, order: IntTuple) -> Layout:
    """A compact layout whose leaves get their strides in the given order, lowest first."""
    extents, ranks = leaves(shape), leaves(order)
    fastest_first = sorted(range(len(extents)), key=lambda leaf: ranks[leaf])
    strides = dict(zip(fastest_first, compact_strides(tuple(extents[leaf] for leaf in fastest_first)), strict=True))
    return Layout(shape, unflatten((strides[leaf] for leaf in range(len(extents))), shape))


def size(value: Layout | IntTuple) -> Int:
    return product(value.shape if isinstance(value, Layout) else value)


def rank(value: Layout | IntTuple) -> int:
    shape = value.shape if isinstance(value, Layout) else value
    return len(shape) if type(shape) is tuple else 1


def cosize(layout: Layout) -> Int:
    return 1 + sum((n - 1) * abs(d) for n, d in zip(leaves(layout.shape), leaves(layout.stride), strict=True))


def select(layout: Layout, modes: tuple[int, ...]) -> Layout:
    return make_layout(*(layout[mode] for mode in modes))


def group(layout: Layout, begin: int, end: int) -> Layout:
    modes = list(layout)
    return make_layout(*modes[:begin], make_layout(*modes[begin:end]), *modes[end:])


def slice_and_offset(coord: IntTuple, layout: Layout) -> tuple[Layout, Any]:
    """The modes that `coord` marks with None, and the offset of the rest."""

    def kept(coord: IntTuple, layout: Layout) -> list[Layout]:
        if type(coord) is not tuple:
            return [layout] if coord is None else []
        return [mode for pair in zip(coord, layout, strict=True) for mode in kept(*pair)]

    offset = layout(map_leaves(lambda digit: 0 if digit is None else digit, coord))
    return (layout if coord is None else make_layout(*kept(coord, layout))), offset
