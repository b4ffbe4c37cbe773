"""Makes a function of scalars work on fragments, `Simd` vectors and NumPy arrays, element by element."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol, cast, overload

import numpy as np

from cute_ir import KernelError
from cute_ir.ir.core import is_building
from cute_ir.types import arithmetic
from cute_ir.types.dtypes import NUMBERS, Scalar
from cute_ir.types.hints import NumberLike, ScalarT

from .hints import CollectionT, Elementwise, Operand, Operator


def is_runtime(value: Any) -> bool:
    """Whether it is a run-time scalar or a collection of them."""
    return isinstance(value, Scalar) or callable(getattr(type(value), "map", None))


def elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    """A collection has `map`. It meets another through `__elementwise__`, or else by iterating in `map`'s order."""
    collections = [operand for operand in operands if not isinstance(operand, NUMBERS)]
    if not collections:
        return function(*operands)
    for collection in collections:
        if hasattr(collection, "__elementwise__"):
            return collection.__elementwise__(function, *operands)
    first = collections[0]
    for other in collections:
        if not is_runtime(other):
            raise KernelError(f"expected a number or a fragment, not {type(other).__name__}")
        if other is not first and len(other) != len(first):
            raise KernelError(f"these fragments differ in size: {len(first)} and {len(other)}")
    streams = [
        iter(other) if other is not first and is_runtime(other) and not isinstance(other, Scalar) else None
        for other in operands
    ]

    def at_element(item: Any) -> Any:
        pairs = zip(operands, streams, strict=True)
        return function(*(item if own is first else own if stream is None else next(stream) for own, stream in pairs))

    return first.map(at_element)


class _HasElementwise(Protocol):
    def __elementwise__(self, function: Callable[..., object], *operands: Operand) -> Elementwise: ...


def elementwise_operator(function: Callable[[Any, Any], Any]) -> tuple[Operator, Operator]:
    """The method and the reflected method, for a class with `__elementwise__`."""

    def method(self: _HasElementwise, other: Operand) -> Elementwise:
        return self.__elementwise__(function, self, other)

    def reflected(self: _HasElementwise, other: Operand) -> Elementwise:
        return self.__elementwise__(function, other, self)

    return cast(Operator, method), cast(Operator, reflected)


def generic(name: str, on_device: Callable[..., Any], on_host: Callable[..., Any]) -> Callable[..., Any]:
    """`on_device` of run-time values, and `on_host` of the others. Python numbers give a Python number."""

    def function(*operands: Operand) -> object:
        if any(map(is_runtime, operands)):
            return elementwise(on_device if is_building() else on_host, *operands)
        with np.errstate(all="ignore"):
            result = on_host(*operands)
        return (
            result.item()
            if all(type(x) in (int, float, bool) for x in operands) and hasattr(result, "item")
            else result
        )

    functools.update_wrapper(function, on_device, ("__doc__",), ())
    function.__name__ = function.__qualname__ = name
    return function


@overload
def where(condition: CollectionT, a: Operand, b: Operand) -> CollectionT: ...
@overload
def where(condition: NumberLike, a: CollectionT, b: Operand) -> CollectionT: ...
@overload
def where(condition: NumberLike, a: NumberLike, b: CollectionT) -> CollectionT: ...
@overload
def where(condition: NumberLike, a: ScalarT, b: ScalarT) -> ScalarT: ...
@overload
def where(condition: NumberLike, a: NumberLike, b: NumberLike) -> Scalar: ...
def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, else `b`, with no branch: both are computed."""
    if not is_building():
        return np.where(condition, a, b)
    return elementwise(arithmetic.select, condition, a, b)
