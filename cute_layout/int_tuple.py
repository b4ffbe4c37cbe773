"""Nested tuples of integers: shapes, strides and coordinates."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from .errors import LayoutError
from .integers import Int, integer_text, multiply, natural_divmod

IntTuple: TypeAlias = Any


def leaves(value: IntTuple) -> tuple[Any, ...]:
    """The integers of a nested tuple, first to last."""
    if type(value) is not tuple:
        return (value,)
    return tuple(leaf for item in value for leaf in leaves(item))


def unflatten(flat: Iterable[Any], profile: IntTuple) -> IntTuple:
    """`flat`, nested like `profile`."""
    items: Iterator[Any] = iter(flat)
    return map_leaves(lambda _: next(items), profile)


def map_leaves(function: Callable[[Any], Any], value: IntTuple) -> IntTuple:
    return tuple(map_leaves(function, item) for item in value) if type(value) is tuple else function(value)


def product(value: IntTuple) -> Int:
    result: Int = 1
    for leaf in leaves(value):
        result = multiply(result, leaf)
    return result


def congruent(a: IntTuple, b: IntTuple) -> bool:
    if type(a) is not tuple or type(b) is not tuple:
        return type(a) is not tuple and type(b) is not tuple
    return len(a) == len(b) and all(map(congruent, a, b))


def compact_strides(shape: IntTuple, first: Int = 1) -> IntTuple:
    """Column-major strides; an extent of 1 gets stride 0."""
    strides = []
    for extent in leaves(shape):
        strides.append(0 if type(extent) is int and extent == 1 else first)
        first = multiply(first, extent)
    return unflatten(strides, shape)


def idx2crd(index: IntTuple, shape: IntTuple) -> IntTuple:
    """The coordinate of an index, nested like `shape`. An index past the end runs on along the last leaf."""
    if type(index) is tuple:
        if type(shape) is not tuple or len(shape) != len(index):
            raise LayoutError(f"the coordinate {tuple_text(index)} does not fit the shape {tuple_text(shape)}")
        return tuple(map(idx2crd, index, shape))
    digits = []
    for extent in leaves(shape)[:-1]:
        index, digit = natural_divmod(index, extent)
        digits.append(digit)
    return unflatten([*digits, index], shape)


def tuple_text(value: IntTuple) -> str:
    if type(value) is tuple:
        return "(" + ",".join(map(tuple_text, value)) + ")"
    return "_" if value is None else integer_text(value)
