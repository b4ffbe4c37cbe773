"""The types of what the algebra takes and gives.

It takes `IntLike` integers. Where it gives one back, the annotation says `int`: a symbol or a run-time integer comes
out only where one went in, and stands for an `int` there.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, SupportsIndex, TypeAlias, TypeVar

from .basis import ScaledBasis
from .integers import IntLike

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

__all__ = ["ArrayT", "Coord", "IntLike", "NestedInts", "Shape", "Stride"]

ArrayT = TypeVar("ArrayT", bound="NDArray[np.integer]")
ItemT = TypeVar("ItemT", covariant=True)


class ListOf(Protocol[ItemT]):
    """A list that is only read. `list` would refuse a `list[int]`, and `Sequence` would accept a `str`."""

    def pop(self, index: SupportsIndex = -1, /) -> ItemT: ...
    def reverse(self) -> None: ...


Shape: TypeAlias = IntLike | tuple["Shape", ...] | ListOf["Shape"]
Stride: TypeAlias = IntLike | ScaledBasis | tuple["Stride", ...] | ListOf["Stride"]
Coord: TypeAlias = IntLike | tuple["Coord", ...] | ListOf["Coord"] | None  # None keeps a mode
NestedInts: TypeAlias = int | tuple["NestedInts", ...]
