"""The types of what the algebra takes and gives.

It takes `IntLike` integers. Where it gives one back, the annotation says `int`: a symbol or a run-time integer comes
out only where one went in, and stands for an `int` there.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol, Self, SupportsIndex, TypeAlias, TypeVar, overload

from .basis import ScaledBasis
from .integers import IntLike

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

__all__ = ["ArrayT", "Coord", "IntLike", "IntOrTuple", "NestedInts", "Point", "Shape", "Stride"]

ArrayT = TypeVar("ArrayT", bound="NDArray[np.integer]")
ItemT = TypeVar("ItemT", covariant=True)


class ListOf(Protocol[ItemT]):
    """A list that is only read. `list` would refuse a `list[int]`, and `Sequence` would accept a `str`."""

    def pop(self, index: SupportsIndex = -1, /) -> ItemT: ...
    def reverse(self) -> None: ...


Shape: TypeAlias = IntLike | tuple["Shape", ...] | ListOf["Shape"]
Stride: TypeAlias = IntLike | ScaledBasis | tuple["Stride", ...] | ListOf["Stride"]
Point: TypeAlias = IntLike | tuple["Point", ...] | ListOf["Point"]  # a coordinate that keeps no mode
Coord: TypeAlias = IntLike | tuple["Coord", ...] | ListOf["Coord"] | None  # None keeps a mode
NestedInts: TypeAlias = int | tuple["NestedInts", ...]

if TYPE_CHECKING:

    class IntOrTuple(int, tuple[Any, ...]):  # type: ignore[misc]
        """An integer or a tuple of these, nested as only the running program knows. So it may be used as either."""

        @overload  # type: ignore[override]
        def __add__(self, other: int, /) -> int: ...
        @overload
        def __add__(self, other: tuple[int, ...], /) -> tuple[int, ...]: ...
        def __add__(self, other: int | tuple[int, ...], /) -> int | tuple[int, ...]: ...
        def __getitem__(self, mode: SupportsIndex | slice, /) -> IntOrTuple: ...
        def __iter__(self) -> Iterator[IntOrTuple]: ...
        def __eq__(self, other: object, /) -> bool: ...
        def __iadd__(self, other: int, /) -> Self: ...  # type: ignore[misc, override]

        __isub__ = __imul__ = __ifloordiv__ = __imod__ = __iadd__

else:
    IntOrTuple = int | tuple
