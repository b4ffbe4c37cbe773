"""How many elements one access to a view can move. Only what is proved of its layout and alignment counts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import cute_layout as cl

from ..types.dtypes import storage_bits
from .memory import Space
from .views import View

WIDEST_ACCESS_BITS = 128
_REGISTER_BITS = 32  # narrower elements stay packed, also where a loop carries them


def moving_modes(layout: cl.Layout) -> list[tuple[Any, Any]]:
    """The (extent, stride) of each leaf of a static shape that has more than one element."""
    return [mode for mode in zip(cl.leaves(layout.shape), cl.leaves(layout.stride), strict=True) if mode[0] > 1]


def _width(view: View, contiguous: int, others: list[tuple[Any, Any]], widest: int) -> int:
    limit = min(widest, view.alignment * 8, 8 << view.swizzle.base if view.swizzle else widest)
    elements = max(limit // storage_bits(view.dtype), 1)
    return math.gcd(elements, contiguous, *(cl.known_divisor(stride) for _, stride in others))


def any_run(layout: cl.Layout) -> tuple[int, list[tuple[Any, Any]]]:
    """How many elements are contiguous, taken in any order, and the modes that repeat that run."""
    modes, contiguous = moving_modes(layout), 1
    while run := [i for i, (_, stride) in enumerate(modes) if type(stride) is int and stride == contiguous]:
        contiguous *= modes.pop(run[0])[0]
    return contiguous, modes


def access_width(view: View) -> int:
    """For accesses that may take the view's elements in any order."""
    return _width(view, *any_run(view.layout), _REGISTER_BITS if view.space is Space.REGISTER else WIDEST_ACCESS_BITS)


def leading_run(layout: cl.Layout) -> tuple[int, list[tuple[Any, Any]]]:
    """How many of the first elements are contiguous, and the modes that repeat that run."""
    modes, contiguous = moving_modes(layout), 1
    while modes and type(modes[0][1]) is int and modes[0][1] == contiguous:
        contiguous *= modes.pop(0)[0]
    return contiguous, modes


def leading_width(view: View) -> int:
    """For accesses that each take the next elements in the view's own order."""
    return _width(view, *leading_run(view.layout), WIDEST_ACCESS_BITS)


def access_groups(view: View) -> Iterator[tuple[Any, int, list[list[int]]]]:
    """For each access: its run-time and constant offsets, and for each of its elements the indices that lie there."""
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
        terms = (digit * stride for digit, stride in zip(digits, runtime_strides, strict=True) if digit)
        yield sum(terms, view.offset), static, indices
