"""For annotations: functions that take numbers, or work element by element on fragments, vectors and arrays."""

# A run-time scalar is also a Python number to the checker, and a collection matches first.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from typing import Protocol, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from cute_ir.types.dtypes import Bool, Float32, Floating, Scalar
from cute_ir.types.hints import NumberLike, ScalarT


class Elementwise(Protocol):
    """A fragment, a `Simd` or a packed pair."""

    @property
    def __elementwise__(self) -> object: ...


Operand: TypeAlias = NumberLike | Elementwise | NDArray[np.generic]
CollectionT = TypeVar("CollectionT", bound=Elementwise | NDArray[np.generic])
ValueT = TypeVar("ValueT", bound=Operand)
FloatingT = TypeVar("FloatingT", bound=Floating)
SelfT = TypeVar("SelfT")


class Unary(Protocol):
    @overload
    def __call__(self, x: CollectionT, /) -> CollectionT: ...
    @overload
    def __call__(self, x: FloatingT, /) -> FloatingT: ...
    @overload
    def __call__(self, x: Scalar, /) -> Scalar: ...
    @overload
    def __call__(self, x: NumberLike, /) -> float: ...


class Rounding(Protocol):
    def __call__(self, x: ValueT, /) -> ValueT: ...


class Predicate(Protocol):
    @overload
    def __call__(self, x: NDArray[np.generic], /) -> NDArray[np.bool_]: ...
    @overload
    def __call__(self, x: CollectionT, /) -> CollectionT: ...
    @overload
    def __call__(self, x: Scalar, /) -> Bool: ...
    @overload
    def __call__(self, x: NumberLike, /) -> bool: ...


class Binary(Protocol):
    @overload
    def __call__(self, a: CollectionT, b: Operand, /) -> CollectionT: ...
    @overload
    def __call__(self, a: NumberLike, b: CollectionT, /) -> CollectionT: ...
    @overload
    def __call__(self, a: Float32, b: NumberLike, /) -> Float32: ...
    @overload
    def __call__(self, a: Scalar, b: NumberLike, /) -> Scalar: ...
    @overload
    def __call__(self, a: NumberLike, b: Scalar, /) -> Scalar: ...
    @overload
    def __call__(self, a: NumberLike, b: NumberLike, /) -> float: ...


class Extreme(Protocol):
    """It gives one of its operands, so integers stay integers."""

    @overload
    def __call__(self, a: CollectionT, b: Operand, /) -> CollectionT: ...
    @overload
    def __call__(self, a: NumberLike, b: CollectionT, /) -> CollectionT: ...
    @overload
    def __call__(self, a: Float32, b: NumberLike, /) -> Float32: ...
    @overload
    def __call__(self, a: ScalarT, b: ScalarT, /) -> ScalarT: ...
    @overload
    def __call__(self, a: ScalarT, b: int, /) -> ScalarT: ...
    @overload
    def __call__(self, a: Scalar, b: NumberLike, /) -> Scalar: ...
    @overload
    def __call__(self, a: NumberLike, b: Scalar, /) -> Scalar: ...
    @overload
    def __call__(self, a: int, b: int, /) -> int: ...
    @overload
    def __call__(self, a: NumberLike, b: NumberLike, /) -> float: ...


class Ternary(Protocol):
    @overload
    def __call__(self, a: CollectionT, b: Operand, c: Operand, /) -> CollectionT: ...
    @overload
    def __call__(self, a: NumberLike, b: CollectionT, c: Operand, /) -> CollectionT: ...
    @overload
    def __call__(self, a: NumberLike, b: NumberLike, c: CollectionT, /) -> CollectionT: ...
    @overload
    def __call__(self, a: NumberLike, b: NumberLike, c: Float32, /) -> Float32: ...
    @overload
    def __call__(self, a: NumberLike, b: NumberLike, c: NumberLike, /) -> Scalar: ...


class _BoundOperator(Protocol[SelfT]):
    def __call__(self, other: SelfT | NumberLike, /) -> SelfT: ...


class Operator(Protocol):
    """A method such as `__add__`, from a collection and a number or another like it to a third."""

    def __get__(self, instance: SelfT, owner: object, /) -> _BoundOperator[SelfT]: ...
