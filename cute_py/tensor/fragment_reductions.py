"""The reductions of a thread's own values that `Fragment` has by name. NaN and ties are as in NumPy and torch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Self, TypeVar, overload

import ctm_py as ctm
import cute_layout as cl
from cute_ir.types.arithmetic import convert_all, select
from cute_ir.types.dtypes import Bool, DType, Float32, Int32, Scalar, as_dtype
from cute_ir.types.hints import DTypeLike
from cute_layout import IntTuple
from cute_layout.hints import IntOrTuple

from .hints import Selection

T = TypeVar("T")


def fold(function: Callable[[T, T], T], items: Sequence[T]) -> T:
    """As a tree, which rounds less than a chain and leaves the hardware independent work."""
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return function(fold(function, items[:half]), fold(function, items[half:]))


def sum_type(dtype: DType) -> DType:
    """Sums are taken in at least 32 bits."""
    return dtype if dtype.bits >= 32 else Float32 if dtype.is_float else Int32


def _first_extreme(values: Sequence[Scalar], greatest: bool) -> tuple[Scalar, Scalar]:
    def better(a: tuple[Scalar, Scalar], b: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        stays = (a[0] >= b[0] if greatest else a[0] <= b[0]) | (a[0] != a[0])
        return select(stays, a[0], b[0], a[0].dtype), select(stays, a[1], b[1])

    pairs: list[tuple[Scalar, Scalar]] = [(value, Int32(index)) for index, value in enumerate(values)]
    return fold(better, pairs)


def _extreme(values: Sequence[Scalar], greatest: bool) -> Scalar:
    if values[0].is_narrow or values[0].dtype is Bool:  # arithmetic would change their type
        return _first_extreme(values, greatest)[0]
    return fold(ctm.math.maximum if greatest else ctm.math.minimum, values)


class NamedReductions:
    """Each gives one number. With `axis` only that mode is reduced, and `keep` is as in `reduce`.

    Either way the reduced modes remain with the extent 1, so that the result broadcasts to the fragment.
    """

    __slots__ = ()

    shape: IntOrTuple
    values: tuple[Scalar, ...]

    def _reduce_groups(self, function: Callable[[Sequence[Scalar]], Scalar], keep: IntTuple) -> Scalar | Self:
        raise NotImplementedError

    def _kept(self, axis: int | None, keep: IntTuple) -> IntTuple:
        if axis is None:
            return keep
        rank = cl.rank(self.shape)
        if type(axis) is not int or not -rank <= axis < rank:
            raise ctm.KernelError(
                f"a fragment of the shape {cl.tuple_text(self.shape)} has no axis {axis!r}",
                remedy="`axis` is one mode. Mark the modes that stay with None, as in keep=(None, 0).",
            )
        if keep != 0:
            raise ctm.KernelError("a reduction takes `axis` or `keep`, not both")
        return tuple(0 if mode == axis % rank else None for mode in range(rank)) if rank > 1 else 0

    @overload
    def sum(self, axis: None = None, *, dtype: DTypeLike | None = None) -> Scalar: ...
    @overload
    def sum(self, axis: int | None = None, *, keep: Selection = 0, dtype: DTypeLike | None = None) -> Self: ...
    def sum(self, axis: int | None = None, *, keep: Selection = 0, dtype: DTypeLike | None = None) -> Scalar | Self:
        """In `dtype`. By default, types of under 32 bits are summed as Float32 or Int32, which the result then is."""
        wide = sum_type(self.values[0].dtype) if dtype is None else as_dtype(dtype)
        return self._reduce_groups(lambda group: fold(operator.add, convert_all(group, wide)), self._kept(axis, keep))

    @overload
    def max(self, axis: None = None) -> Scalar: ...
    @overload
    def max(self, axis: int | None = None, *, keep: Selection = 0) -> Self: ...
    def max(self, axis: int | None = None, *, keep: Selection = 0) -> Scalar | Self:
        """NaN if any value is NaN."""
        return self._reduce_groups(lambda group: _extreme(group, True), self._kept(axis, keep))

    @overload
    def min(self, axis: None = None) -> Scalar: ...
    @overload
    def min(self, axis: int | None = None, *, keep: Selection = 0) -> Self: ...
    def min(self, axis: int | None = None, *, keep: Selection = 0) -> Scalar | Self:
        """NaN if any value is NaN."""
        return self._reduce_groups(lambda group: _extreme(group, False), self._kept(axis, keep))

    @overload
    def argmax(self, axis: None = None) -> Scalar: ...
    @overload
    def argmax(self, axis: int | None = None, *, keep: Selection = 0) -> Self: ...
    def argmax(self, axis: int | None = None, *, keep: Selection = 0) -> Scalar | Self:
        """The index, among the values reduced, of the first NaN or else of the first greatest."""
        return self._reduce_groups(lambda group: _first_extreme(group, True)[1], self._kept(axis, keep))

    @overload
    def argmin(self, axis: None = None) -> Scalar: ...
    @overload
    def argmin(self, axis: int | None = None, *, keep: Selection = 0) -> Self: ...
    def argmin(self, axis: int | None = None, *, keep: Selection = 0) -> Scalar | Self:
        """The index, among the values reduced, of the first NaN or else of the first least."""
        return self._reduce_groups(lambda group: _first_extreme(group, False)[1], self._kept(axis, keep))
