"""Ragged tensor maps: TMA on rows `start` to `stop` of a tensor, where only the device knows those two.

TMA clips at a map's extents, which are fixed at the launch. So the map claims 2³⁰ rows, and the part is laid against
their end. Two further axes bring the address back, one by `stop` rows and one by a full turn of its 64 bits:

    axis      stride in bytes   coordinate
    rows      s                 2³⁰ − (stop − start) + row     past the extent from row = stop − start on
    stop      s                 stop
    return    2³⁴ − s           2³⁰                            the sum is 2⁶⁴ + (start + row) · s

The map is never changed, so it needs no workspace and no fence. Its address stays the tensor's own, as loads require.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cute_layout as cl
from cute_layout import Layout

from ..errors import KernelError
from ..types.arithmetic import convert
from ..types.dtypes import Int32, storage_bits
from .core import builder
from .host import to_expression
from .views import View, plain_view

MOST_ROWS = 1 << 30
_ANY_COORDINATE = 0x7FFF0000
_FULL_TURN_BYTES = 1 << 34  # when taken MOST_ROWS times


class Ragged(NamedTuple):
    """`length` elements from `start` on, along `axis` of `outer`, all of which the launcher knows."""

    outer: View
    axis: int
    start: Any
    length: Any

    def coordinate(self, row: Any) -> Any:
        return MOST_ROWS - convert(self.length, Int32) + convert(row, Int32)

    def further_coordinates(self) -> list[Any]:
        return [convert(self.start + self.length, Int32), MOST_ROWS]

    def widen(self, recipe: dict[str, Any], position: int) -> dict[str, Any]:
        """The recipe of `outer`'s map, whose axis at `position` is the ragged one, with the two further axes."""
        extents, stride = list(recipe["extents"]), recipe["strides"][position - 1]
        rows, extents[position] = extents[position], MOST_ROWS
        back = ["sub", "i64", _FULL_TURN_BYTES * 8 // storage_bits(self.outer.dtype), stride]
        return recipe | {
            "extents": [*extents, _ANY_COORDINATE, _ANY_COORDINATE],
            "strides": [*recipe["strides"], stride, back],
            "box": [*recipe["box"], 1, 1],
            "ragged": [position, rows],
        }


def _is_known_at_launch(number: Any) -> bool:
    try:
        to_expression(number, "", builder().module)
    except KernelError:
        return False
    return True


def as_ragged(whole: View) -> Ragged | None:
    """None, unless `whole` was narrowed to bounds that only the device knows."""
    if whole.narrowed is None:
        return None
    root, starts = whole.narrowed
    extents, strides = list(cl.leaves(whole.layout.shape)), cl.leaves(whole.layout.stride)
    axes = [
        axis
        for axis, bounds in enumerate(zip(starts, extents, strict=True))
        if not all(map(_is_known_at_launch, bounds))
    ]
    if not axes:
        return None
    if len(axes) > 1:
        raise KernelError(
            f"TMA takes bounds that only the device knows along one axis of `{root.pointer.origin}`, not {len(axes)}",
            remedy="Reach the others by index, or with domain_offset, which does not clip.",
        )
    (axis,) = axes
    length, extents[axis] = extents[axis], cl.leaves(root.layout.shape)[axis]
    pointer = root.pointer + sum(start * strides[at] for at, start in enumerate(starts) if at != axis)
    outer = plain_view(pointer, Layout(cl.unflatten(extents, whole.layout.shape), whole.layout.stride))
    return Ragged(outer, axis, starts[axis], length)
