"""An output that cannot race: each thread reaches one element, its own."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeAlias, cast

from cute_ir import KernelError
from cute_ir.ir import views
from cute_ir.ir.core import Requirement, builder, when
from cute_ir.ir.memory import Variable
from cute_ir.source import current_source
from cute_ir.types.dtypes import Bool, DType, Scalar
from cute_ir.types.hints import NumberLike
from cute_layout.hints import IntOrTuple

from .intrinsics import block, thread
from .tracing.state import Immutable

_COORDINATES = {1: ("1d",), 2: ("row", "column")}


class ThreadIndex(Immutable):
    """This thread's place in a grid of one or two dimensions. No other thread has it, and nothing can forge it."""

    __slots__ = ("coordinates",)

    def __init__(self, rank: int = 1) -> None:
        if rank not in _COORDINATES:
            raise KernelError(f"a ThreadIndex has 1 or 2 dimensions, not {rank!r}")
        self.coordinates: tuple[Scalar, ...] = (thread.index_1d(),) if rank == 1 else thread.index_2d()

    def get(self) -> IntOrTuple:
        """As `ctm.thread.index_1d()` or `index_2d()`, for indexing other tensors."""
        return cast(IntOrTuple, self.coordinates[0] if len(self.coordinates) == 1 else self.coordinates)


OwnIndex: TypeAlias = ThreadIndex | Scalar | tuple[Scalar, ...]


class DisjointSlice(Immutable):
    """A parameter of one or two axes. `out[index]` takes this thread's `ThreadIndex`, `index_1d()` or `index_2d()`.

    A thread whose index lies outside writes nothing and reads 0. `index in out` says whether it lies inside.
    """

    __slots__ = ("_elements",)
    writable: ClassVar[bool] = True
    exclusive: ClassVar[bool] = True  # no other argument may share its memory

    def __init__(self, elements: views.View) -> None:
        self._elements = elements

    @classmethod
    def __from_view__(cls, view: views.View) -> Self:
        rank, name = len(view.layout.shape), view.pointer.origin.name
        for axis in range(rank, 3) if rank in _COORDINATES else ():
            message = f"`{name}` is a {rank}-D DisjointSlice, so the grid must not extend along {'xyz'[axis]}"
            builder().module.requirements.append(
                Requirement(["le", "bool", ["grid", axis], 1], message, current_source())
            )
        return cls(view)

    @property
    def name(self) -> str:
        return self._elements.pointer.origin.name

    @property
    def dtype(self) -> DType:
        return self._elements.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._elements.layout.shape)

    @property
    def size(self) -> int:
        return functools.reduce(operator.mul, self.shape, 1)

    def _coordinates(self, index: Any) -> Sequence[Scalar]:
        rank = len(self.shape)
        if rank not in _COORDINATES:
            raise KernelError(f"a DisjointSlice has 1 or 2 axes, but `{self.name}` has {rank}")
        given = index.coordinates if isinstance(index, ThreadIndex) else index if isinstance(index, tuple) else (index,)
        if tuple(map(thread.coordinate_name, given)) != _COORDINATES[rank]:
            raise KernelError(
                f"`{self.name}` is a {rank}-D DisjointSlice, and this is not the thread's own index, so it could race",
                remedy=f"Index it with ctm.ThreadIndex({rank}) or ctm.thread.index_{rank}d(), unchanged, "
                "or make it a cute.TensorMut.",
            )
        if rank == 2 and block.size(2) > 1:
            raise KernelError(f"threads that differ only along z would share an element of `{self.name}`")
        return given

    def __contains__(self, index: OwnIndex) -> Bool:
        return cast(Bool, functools.reduce(operator.and_, map(operator.lt, self._coordinates(index), self.shape)))

    def __getitem__(self, index: OwnIndex) -> Scalar:
        value = Variable(self.dtype.unknown())
        value.set(0)
        with when(self.__contains__(index)):
            value.set(views.load_element(self._elements, tuple(self._coordinates(index))))
        return cast(Scalar, value.get())

    def __setitem__(self, index: OwnIndex, value: NumberLike) -> None:
        with when(self.__contains__(index)):
            views.store_element(self._elements, tuple(self._coordinates(index)), value)

    __iter__ = None
