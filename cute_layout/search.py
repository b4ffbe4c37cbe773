"""Composition where divisibility proves nothing: find the only possible answer, then check it.

A = (4,3):(3,1) at the multiples of 5 gives 0, 4, 8, 12, 5, ... A layout with those values must start with the mode
4:4, because they rise by 4 until the fifth. So each leaf of B has one candidate, cut wherever its values break stride.
The candidate is right if adding up its pieces never carries from one of A's digits into the next. Carries can also
cancel by luck, and only that is settled by trying every index.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .basis import ScaledBasis, path_and_scale
from .errors import LayoutError
from .int_tuple import digits_of
from .integers import multiply
from .layout import Mode

SEARCH_LIMIT = 1 << 16


class _Piece(NamedTuple):
    """`extent` indices of B, `place` apart, whose values are `step` apart."""

    extent: int
    step: int
    place: int


class _Function:
    """A, with a stand-in for each stride that is no static integer: one so large that unlike terms never cancel."""

    def __init__(self, modes: Sequence[Mode], largest_index: int) -> None:
        self.extents: list[int] = [extent for extent, _ in modes[:-1]]
        terms: list[tuple[Any, int]] = []
        for position, (_, stride) in enumerate(modes):
            path, scale = path_and_scale(stride)
            terms.append((path, scale) if type(scale) is int else (position, 1))
        radix = 4 * (largest_index + 1) * (1 + sum(abs(scale) for _, scale in terms))
        kinds = list(dict.fromkeys([(), *(kind for kind, _ in terms)]))
        self.strides: list[int] = [scale * radix ** kinds.index(kind) for kind, scale in terms]

    def inner_digits(self, index: int) -> list[int]:
        return digits_of(index, (*self.extents, 1))[:-1]

    def __call__(self, index: int) -> int:
        value: int = 0
        for extent, stride in zip(self.extents, self.strides, strict=False):
            index, digit = divmod(index, extent)
            value += digit * stride
        return value + index * self.strides[-1]


def _too_large() -> LayoutError:
    return LayoutError(
        f"divisibility does not decide it, and the search gave up at its limit of {SEARCH_LIMIT} indices"
    )


def _first_break(function: _Function, count: int, step: int) -> int:
    """The first multiple of `step` at which the values break stride; `count` if none does."""
    pairs = zip(function.extents, function.inner_digits(step), strict=True)
    first_carry = min((-(-extent // digit) for extent, digit in pairs if digit), default=count)
    stride = function(step)
    period = math.prod(function.extents)
    last = min(count, period // math.gcd(period, step) + 1)  # the carries repeat from there on
    for multiple in range(first_carry, last):
        if function(multiple * step) != multiple * stride:
            return multiple
        if multiple - first_carry > SEARCH_LIMIT:
            raise _too_large()
    return count


def _cut(function: _Function, leaf: _Piece) -> list[_Piece]:
    count, step, place = leaf
    pieces = []
    while count > 1:
        run = _first_break(function, count, step)
        if count % run:
            raise LayoutError(
                f"no layout has these values: along the mode {leaf.extent}:{leaf.step} they break stride at index "
                f"{run * place}, after {run} steps, and {run} does not divide {count} (shape divisibility)",
                index=run * place,
            )
        pieces.append(_Piece(run, step, place))
        count, step, place = count // run, step * run, place * run
    return pieces


def _check_sums(function: _Function, pieces: list[_Piece]) -> None:
    """That A of a sum of steps is the sum of their values."""
    carrying = [piece for piece in pieces if any(function.inner_digits(piece.step))]
    reached = [[digit * (piece.extent - 1) for digit in function.inner_digits(piece.step)] for piece in carrying]
    if all(sum(column) < extent for extent, *column in zip(function.extents, *reached, strict=True)):
        return
    strides = [function(piece.step) for piece in carrying]
    corner = tuple(piece.extent - 1 for piece in carrying)
    ranges = (range(min(piece.extent, SEARCH_LIMIT)) for piece in reversed(carrying))
    points = (point[::-1] for point in itertools.islice(itertools.product(*ranges), SEARCH_LIMIT))
    for point in itertools.chain([corner], points):
        inner = sum(digit * piece.step for digit, piece in zip(point, carrying, strict=True))
        if function(inner) != sum(digit * stride for digit, stride in zip(point, strides, strict=True)):
            index = sum(digit * piece.place for digit, piece in zip(point, carrying, strict=True))
            raise LayoutError(
                f"no layout has these values: at index {index} the steps of the second layout add up to {inner} and "
                "carry from one mode of the first into the next (stride divisibility)",
                index=index,
            )
    if math.prod(piece.extent for piece in carrying) > SEARCH_LIMIT:
        raise _too_large()


def _stride_at(modes: Sequence[Mode], step: int) -> Any:
    digits = digits_of(step, tuple(extent for extent, _ in modes))
    terms = [path_and_scale(multiply(stride, digit)) for digit, (_, stride) in zip(digits, modes, strict=True)]
    paths = {path for path, scale in terms if type(scale) is not int or scale}
    if len(paths) > 1:
        raise LayoutError(f"a step of {step} moves along several axes at once, and a stride has only one")
    stride = sum(scale for _, scale in terms)
    for axis in reversed(next(iter(paths), ())):
        stride = ScaledBasis(stride, axis)
    return stride


def search(modes: Sequence[Mode], leaves: Sequence[tuple[int, int]]) -> list[list[Mode]]:
    """For each leaf of B, its modes in A ∘ B. The leaves, and the extents of A but for its last, are static."""
    function = _Function(modes, sum(count * step for count, step in leaves))
    places = itertools.accumulate((count for count, _ in leaves), lambda a, b: a * b, initial=1)
    cuts = [_cut(function, _Piece(*leaf, place)) for leaf, place in zip(leaves, places, strict=False)]
    _check_sums(function, [piece for pieces in cuts for piece in pieces])
    return [[(piece.extent, _stride_at(modes, piece.step)) for piece in pieces] for pieces in cuts]
