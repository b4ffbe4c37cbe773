"""Strides that step through coordinates instead of memory: `4@1` adds 4 to axis 1, and `4@0@1` to its part 0."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from .errors import LayoutError
from .integers import Int, IntLike, as_integer, as_static, equal, identity_of, integer_text, is_constant, multiply

MAX_AXIS = 1023


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ScaledBasis:
    """`scale` steps along `axis`. The scale is itself a ScaledBasis where that axis is nested."""

    scale: Int
    axis: int

    def __init__(self, scale: IntLike | ScaledBasis, axis: int) -> None:
        checked = scale if isinstance(scale, ScaledBasis) else as_integer(scale, "the scale of a coordinate stride")
        object.__setattr__(self, "scale", checked)
        object.__setattr__(self, "axis", as_static(axis, "the axis of a coordinate stride", least=0))
        if self.axis > MAX_AXIS:
            raise LayoutError(f"the axis of a coordinate stride is at most {MAX_AXIS}, not {self.axis}")

    def __mul__(self, factor: IntLike) -> ScaledBasis:
        scale = self.scale * factor if isinstance(self.scale, ScaledBasis) else multiply(self.scale, factor)
        return ScaledBasis(scale, self.axis)

    __rmul__ = __mul__

    def _key(self) -> Hashable:
        return identity_of(self.scale), self.axis

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScaledBasis) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        text = integer_text(self.scale)
        return f"({text})@{self.axis}" if " " in text else f"{text}@{self.axis}"

    def __repr__(self) -> str:
        return f"ScaledBasis({self.scale!r}, {self.axis})"


def path_and_scale(stride: Any) -> tuple[tuple[int, ...], Int]:
    """The axes that a stride steps along, outermost first, and by how much. A plain stride has no axes."""
    path = []
    while isinstance(stride, ScaledBasis):
        path.append(stride.axis)
        stride = stride.scale
    return tuple(path), stride


def continues(extent: Int, stride: Any, next_stride: Any) -> bool:
    """Whether `next_stride` is proved to be `extent` times `stride`."""
    (path, scale), (next_path, next_scale) = path_and_scale(stride), path_and_scale(next_stride)
    return path == next_path and equal(next_scale, extent, scale)


def weighted_sum(terms: Iterable[tuple[Int, Any]]) -> Any:
    """The sum of digit × stride: an integer, or a coordinate if the strides have axes."""
    total: Int = 0
    axes: dict[int, list[tuple[Int, Any]]] = {}
    for digit, stride in terms:
        if type(stride) is ScaledBasis:
            axes.setdefault(stride.axis, []).append((digit, stride.scale))
        else:
            total = total + multiply(digit, stride)
    if not axes:
        return as_integer(total, "an offset")
    if not is_constant(total, 0):
        raise LayoutError("a layout cannot add an offset to a coordinate: give all of its strides an axis, or none")
    return tuple(weighted_sum(axes.get(axis, ())) for axis in range(max(axes) + 1))
