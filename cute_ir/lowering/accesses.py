"""Loads and stores of whole views, in the widest accesses that their layout and alignment prove legal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import cute_layout as cl
from cute_layout import Swizzle

from ..ir.core import Op
from ..ir.memory import Pointer, read, write
from ..ir.vectors import access_groups, access_width
from ..ir.views import View, locate, swizzle_period, unrolled
from ..types.dtypes import Scalar, storage_bits

__all__ = ["access_width", "element_address", "element_offsets", "read_view", "write_view"]


def element_offsets(layout: cl.Layout) -> list[int]:
    """Every value of a static layout, in order."""
    unrolled(cl.size(layout))
    offsets = [0]
    for extent, stride in zip(cl.leaves(layout.shape), cl.leaves(layout.stride), strict=True):
        offsets = [offset + digit * stride for digit in range(extent) for offset in offsets]
    return offsets


def element_address(view: View, pointer: Pointer, offset: Any, static: int = 0) -> tuple[Pointer, int]:
    """A pointer and a constant offset that reach `offset + static` elements past `pointer`, through the swizzle."""
    if view.swizzle is None:
        return pointer + offset, static
    bits = storage_bits(view.dtype)
    on_elements = Swizzle(view.swizzle.bits, view.swizzle.base + 4 - bits.bit_length(), view.swizzle.shift)
    within = static % (swizzle_period(view.swizzle) * 8 // bits)
    return pointer + on_elements(offset + within), static - within


def _accesses(view: View) -> Iterator[tuple[Pointer, int, list[list[int]]]]:
    for offset, static, indices in access_groups(view):
        yield *element_address(view, view.pointer, offset, static), indices


def read_view(view: View) -> list[Scalar]:
    values: dict[int, Scalar] = {}
    for pointer, offset, indices in _accesses(view):
        for value, places in zip(read(pointer, offset, len(indices)), indices, strict=True):
            values.update(dict.fromkeys(places, value))
    return [values[index] for index in range(len(values))]


def write_view(view: View, values: Sequence[Scalar]) -> None:
    for pointer, offset, indices in _accesses(view):
        write(pointer, [values[places[-1]] for places in indices], offset)


def lower_load(op: Op) -> list[Scalar]:
    return read_view(op.operands[0])


def lower_store(op: Op) -> None:
    write_view(op.operands[0], op.operands[1:])


def _address_of_element(op: Op) -> tuple[Pointer, int]:
    view = op.operands[0]
    return element_address(view, *locate(view, op.attrs["coord"])[1:])


def lower_load_element(op: Op) -> list[Scalar]:
    return read(*_address_of_element(op))


def lower_store_element(op: Op) -> None:
    pointer, offset = _address_of_element(op)
    write(pointer, op.operands[1:2], offset)
