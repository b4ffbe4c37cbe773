"""Loads and stores of whole views, in the widest accesses that their layout and alignment prove legal."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import cute_layout as cl
from cute_layout import Swizzle

from ..core import Op
from ..dtypes import Scalar, storage_bits
from ..memory import Pointer, Space, read, write
from ..views import View, locate, swizzle_period

WIDEST_ACCESS_BITS = 128


def element_offsets(layout: cl.Layout) -> list[int]:
    """Every value of a static layout, in order."""
    offsets = [0]
    for extent, stride in zip(cl.leaves(layout.shape), cl.leaves(layout.stride), strict=True):
        offsets = [offset + digit * stride for digit in range(extent) for offset in offsets]
    return offsets


def element_address(view: View, pointer: Pointer, offset: Any, static: int = 0) -> tuple[Pointer, int]:
    """A pointer and a constant offset that reach `offset + static` elements past `pointer`, through the swizzle."""
    if view.swizzle is None:
        return pointer + offset, static
    element_bytes = storage_bits(view.dtype) // 8
    on_elements = Swizzle(view.swizzle.bits, view.swizzle.base - element_bytes.bit_length() + 1, view.swizzle.shift)
    within = static % (swizzle_period(view.swizzle) // element_bytes)
    return pointer + on_elements(offset + within), static - within


def access_width(view: View) -> int:
    """The elements that each access to the whole of `view` can move."""
    if view.space is Space.REGISTER:
        return 1
    bits = storage_bits(view.dtype)
    limit = min(WIDEST_ACCESS_BITS, view.alignment * 8, 8 << view.swizzle.base if view.swizzle else WIDEST_ACCESS_BITS)
    modes = [m for m in zip(cl.leaves(view.layout.shape), cl.leaves(view.layout.stride), strict=True) if m[0] > 1]
    contiguous = 1
    while run := [i for i, (_, stride) in enumerate(modes) if type(stride) is int and stride == contiguous]:
        contiguous *= modes.pop(run[0])[0]
    return math.gcd(max(limit // bits, 1), contiguous, *(cl.known_divisor(stride) for _, stride in modes))


def _accesses(view: View) -> Iterator[tuple[Pointer, int, list[list[int]]]]:
    """For each access: its pointer, its constant offset, and for each of its elements the indices that lie there."""
    width = access_width(view)
    extents, strides = cl.leaves(view.layout.shape), cl.leaves(view.layout.stride)
    groups: dict[tuple[tuple[int, ...], int], list[list[int]]] = {}
    for index, digits in enumerate(itertools.product(*map(range, reversed(extents)))):
        steps = list(zip(reversed(digits), strides, strict=True))
        static = sum(digit * stride for digit, stride in steps if type(stride) is int)
        key = tuple(digit for digit, stride in steps if type(stride) is not int), static - static % width
        groups.setdefault(key, [[] for _ in range(width)])[static % width].append(index)
    runtime_strides = [stride for stride in strides if type(stride) is not int]
    for (digits, static), indices in groups.items():
        offset = sum(
            (digit * stride for digit, stride in zip(digits, runtime_strides, strict=True) if digit), view.offset
        )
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
