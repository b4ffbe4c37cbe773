"""What a type checker knows of a run-time scalar's operators. `Scalar` has the code.

To the checker a scalar is also an `int` and a `float`, since in a kernel it stands wherever they do: in `total = 0`
and then `total += x[i]`, or in `min(n, 128)`. A result has a named type where the operands' types decide it, and is
otherwise a `Scalar`.
"""

# No class can have both bases, or replace their operators with these.
# mypy: disable-error-code="misc, override, assignment, overload-overlap, overload-cannot-match"

from __future__ import annotations

from typing import TYPE_CHECKING, Self, TypeVar, overload

if TYPE_CHECKING:
    from ..ir.core import Value
    from .dtypes import (
        BFloat16,
        Bool,
        Float16,
        Float32,
        Float64,
        Int32,
        Int64,
        Integer,
        NarrowFloat,
        NumberLike,
        Scalar,
    )

    IntegerT = TypeVar("IntegerT", bound=Integer)
    HalfT = TypeVar("HalfT", bound=Float16 | BFloat16)

    class ScalarOperators(Value, int, float):
        @overload
        def __add__(self: Float64, other: NumberLike, /) -> Float64: ...
        @overload
        def __add__(self, other: Float64, /) -> Float64: ...
        @overload
        def __add__(self: Float32 | NarrowFloat, other: NumberLike, /) -> Float32: ...
        @overload
        def __add__(self, other: Float32, /) -> Float32: ...
        @overload
        def __add__(self: Int64, other: Integer | Bool, /) -> Int64: ...
        @overload
        def __add__(self: Integer, other: Int64, /) -> Int64: ...
        @overload
        def __add__(self: Int32, other: Int32 | Bool, /) -> Int32: ...
        @overload
        def __add__(self: HalfT, other: HalfT, /) -> HalfT: ...
        @overload
        def __add__(self: IntegerT, other: IntegerT, /) -> IntegerT: ...
        @overload
        def __add__(self, other: Scalar, /) -> Scalar: ...
        @overload
        def __add__(self: IntegerT, other: int, /) -> IntegerT: ...
        @overload
        def __add__(self: HalfT, other: float, /) -> HalfT: ...
        @overload
        def __add__(self, other: NumberLike, /) -> Scalar: ...
        def __add__(self, other: NumberLike, /) -> Scalar: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __add__
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __add__

        @overload
        def __truediv__(self: Float64, other: NumberLike, /) -> Float64: ...
        @overload
        def __truediv__(self, other: Float64, /) -> Float64: ...
        @overload
        def __truediv__(self: Float32 | NarrowFloat, other: NumberLike, /) -> Float32: ...
        @overload
        def __truediv__(self, other: NumberLike, /) -> Scalar: ...
        def __truediv__(self, other: NumberLike, /) -> Scalar: ...

        __rtruediv__ = __truediv__

        @overload
        def __and__(self: Bool, other: Bool | bool, /) -> Bool: ...
        @overload
        def __and__(self: IntegerT, other: IntegerT, /) -> IntegerT: ...
        @overload
        def __and__(self, other: Scalar, /) -> Scalar: ...
        @overload
        def __and__(self: IntegerT, other: int, /) -> IntegerT: ...
        @overload
        def __and__(self, other: NumberLike, /) -> Scalar: ...
        def __and__(self, other: NumberLike, /) -> Scalar: ...

        __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __and__

        def __divmod__(self, other: NumberLike, /) -> tuple[Scalar, Scalar]: ...

        __rdivmod__ = __divmod__

        def __lt__(self, other: NumberLike, /) -> Bool: ...

        __le__ = __gt__ = __ge__ = __lt__

        def __eq__(self, other: object, /) -> Bool: ...
        def __ne__(self, other: object, /) -> Bool: ...

        # `i += x[j]` leaves the variable's declared type as it is.
        def __iadd__(self, other: NumberLike, /) -> Self: ...

        __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __iadd__
        __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = __iadd__
