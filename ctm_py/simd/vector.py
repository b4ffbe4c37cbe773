"""The vector itself. Element e is in slot e // 32 of lane e % 32. For a length of 70:

    slot 0    0  1  2  3  4  5  6 ... 31
    slot 1   32 33 34 35 36 37 38 ... 63
    slot 2   64 65 66 67 68 69 69 ... 69

The lanes past the end repeat the last element, so they trap only where a real one would.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast, overload

import numpy as np
from numpy.typing import NDArray

from cute_ir.ir.core import is_building
from cute_ir.types.dtypes import NUMBERS, Bool, DType, Int32, Scalar, as_dtype
from cute_ir.types.frameworks import REFUSES_TORCH
from cute_ir.types.hints import Condition, DTypeLike, Index, NumberLike

from ..hints import TensorLike
from ..intrinsics.warp import SIZE
from ..numbers import math
from ..numbers.hints import Operator
from ..numbers.mapping import elementwise_operator
from ..tracing.calls import callee
from ..tracing.state import Immutable
from .lanes import lanes

Combine: TypeAlias = Callable[[Scalar, Scalar], NumberLike]
Row: TypeAlias = TensorLike | NDArray[np.generic]  # of one axis: a tensor in a kernel, and an array outside


def _traced(function: Callable[..., Any]) -> Any:
    return callee(function) if is_building() else function


class Simd(Immutable):
    """A warp's vector of compile-time length. Every lane must make the same calls, with the same scalar arguments."""

    __slots__ = ("length", "slots")

    def __init__(self, length: int, slots: Sequence[NumberLike | NDArray[np.generic]]) -> None:
        """Use `iota`, `splat`, `of` or `load`."""
        self.length, self.slots = length, tuple(lanes().converted(slots))

    @staticmethod
    def iota(length: int) -> Simd:
        """0, 1, 2 and so on, as Int32."""
        if type(length) is not int or length < 1:
            raise lanes().error(f"the length of a Simd is a positive compile-time integer, not {length!r}")
        *whole, last = (lanes().lane() + start for start in range(0, length, SIZE))
        return Simd(length, [*whole, math.minimum(last, length - 1) if length % SIZE else last])

    @staticmethod
    def splat(value: NumberLike, length: int) -> Simd:
        return Simd(length, [value] * len(Simd.iota(length).slots))

    @staticmethod
    def of(values: Sequence[NumberLike]) -> Simd:
        """From a list of numbers."""
        places = Simd.iota(len(values))
        vectors = [Simd(1, [value]) for value in lanes().converted(values)]
        slots = [vector.slots[0] for vector in vectors[::SIZE]]
        for index, vector in enumerate(vectors):
            slots[index // SIZE] = lanes().where(
                places.slots[index // SIZE] == index, *vector.slots, slots[index // SIZE]
            )
        return Simd(len(values), slots)

    @staticmethod
    def load(memory: Row, start: Index, length: int, fill: NumberLike | Simd = 0) -> Simd:
        """`memory[start : start + length]` of a tensor of one axis, with `fill` where that lies outside it."""
        return Simd.gather(memory, Simd.iota(length) + start, fill=fill)

    @staticmethod
    def gather(memory: Row, indices: Simd, mask: Condition | Simd = True, fill: NumberLike | Simd = 0) -> Simd:
        """`memory[indices]`, with `fill` where the mask is false or an index lies outside."""
        return indices._padded([lanes().gather(memory, *access) for access in indices._accesses(memory, mask, fill)])

    def store(self, memory: Row, start: Index, mask: Condition | Simd = True) -> None:
        """Writes `memory[start : start + len(self)]`, but not outside the tensor or where the mask is false."""
        self.scatter(memory, Simd.iota(self.length) + start, mask)

    def scatter(self, memory: Row, indices: Simd, mask: Condition | Simd = True) -> None:
        """Writes `memory[indices]`, under the same rule. The indices that are written must differ."""
        for access in indices._accesses(memory, mask, self):
            lanes().scatter(memory, *access)

    def _accesses(self, memory: Any, mask: Any, values: Any) -> Iterator[tuple[Any, Any, Any]]:
        """With this vector as the indices: for each slot the index, whether the lane takes part, and the value."""
        active = (self >= 0) & (self < lanes().size(memory)) & (mask != 0)
        for slot, (index, wanted, value) in enumerate(self._aligned(self, active, values)):
            yield index, wanted & self._is_real(slot), value

    def _padded(self, slots: list[Any]) -> Simd:
        """A vector of this length, from slots whose lanes past the end hold anything."""
        if self.length % SIZE:
            slots[-1] = lanes().shuffle(slots[-1], math.minimum(lanes().lane(), self.length % SIZE - 1))
        return Simd(self.length, slots)

    def __parts__(self) -> Sequence[object]:
        return str(self.length), self.slots

    def __from_parts__(self, parts: Sequence[Any]) -> Simd:
        return Simd(self.length, parts[1])

    @property
    def dtype(self) -> DType:
        return as_dtype(self.slots[0].dtype)

    def __len__(self) -> int:
        return self.length

    def _is_real(self, slot: int) -> Any:
        """In which lanes the slot holds an element of its own."""
        return True if (slot + 1) * SIZE <= self.length else lanes().lane() < self.length % SIZE

    def _aligned(self, *operands: Any) -> Iterator[tuple[Any, ...]]:
        """For each slot, that slot of each vector, and each number as it is."""
        for operand in operands:
            if not isinstance(operand, NUMBERS) and not (isinstance(operand, Simd) and len(operand) == len(self)):
                raise lanes().error(f"a Simd of {len(self)} meets numbers and others of its length, not {operand!r}")
        return zip(*(x.slots if isinstance(x, Simd) else [x] * len(self.slots) for x in operands), strict=True)

    def __elementwise__(self, function: Callable[..., object], *operands: object) -> Simd:
        return Simd(self.length, [_traced(function)(*slots) for slots in self._aligned(*operands)])

    def map(self, function: Callable[[Scalar], NumberLike]) -> Simd:
        return self.__elementwise__(function, self)

    def to(self, dtype: DTypeLike) -> Simd:
        return Simd(self.length, lanes().converted(self.slots, dtype))

    def select(self, if_true: NumberLike | Simd, if_false: NumberLike | Simd) -> Simd:
        """With this vector as the mask."""
        return self.__elementwise__(lanes().where, self, if_true, if_false)

    @overload
    def __getitem__(self, index: int | np.integer) -> Scalar: ...
    @overload
    def __getitem__(self, index: slice | Simd) -> Simd: ...
    def __getitem__(self, index: int | np.integer | slice | Simd) -> Scalar | Simd:
        """One element in every lane, or a slice, or for a Simd of indices a `shuffle`. A run-time index wraps."""
        if isinstance(index, slice):
            places = range(self.length)[index]
            return self.shuffle(Simd.iota(len(places)) * places.step + places.start)
        if isinstance(index, Simd):
            return self.shuffle(index)
        if isinstance(index, int):
            slot, lane = divmod(range(self.length)[index], SIZE)
            return cast("Scalar | Simd", lanes().uniform(lanes().shuffle(self.slots[slot], lane)))
        return cast("Scalar | Simd", lanes().uniform(self.shuffle(Simd.splat(index, 1)).slots[0]))

    def __iter__(self) -> Iterator[Scalar]:
        return map(self.__getitem__, range(self.length))

    def shuffle(self, indices: Simd | Sequence[int]) -> Simd:
        """Element i of the result is `self[indices[i] % len(self)]`."""

        def fetch(index: Any) -> Any:
            found = lanes().shuffle(self.slots[0], index % SIZE)
            for slot, values in enumerate(self.slots[1:], 1):
                found = lanes().where(index // SIZE == slot, lanes().shuffle(values, index % SIZE), found)
            return found

        wrapped: Simd = (indices if isinstance(indices, Simd) else Simd.of(indices)) % self.length
        return wrapped.map(fetch)

    def reverse(self) -> Simd:
        return self.shuffle(self.length - 1 - Simd.iota(self.length))

    def roll(self, shift: Index) -> Simd:
        """As `np.roll`."""
        return self.shuffle(Simd.iota(self.length) - shift % self.length)

    def reduce(self, combine: Combine) -> Scalar:
        """All elements combined in a tree, for every lane. `combine` must be associative and commutative."""
        warp, combine, total = lanes(), _traced(combine), self.slots[0]
        for slot, values in enumerate(self.slots[1:], 1):
            total = warp.where(self._is_real(slot), combine(total, values), total)
        width = min(self.length, SIZE)
        for distance in (16, 8, 4, 2, 1):
            if distance < width:
                merged = combine(total, warp.shuffle(total, warp.lane() + distance))
                total = merged if width == 2 * distance else warp.where(warp.lane() + distance < width, merged, total)
                width = distance
        return cast(Scalar, warp.uniform(warp.shuffle(total, 0)))

    def scan(self, combine: Combine, initial: NumberLike | None = None) -> Simd:
        """Each element combined with all before it. With `initial` it starts from that, and leaves the element out."""
        warp, combine, slots = lanes(), _traced(combine), list[Any]()
        if initial is not None:
            return (Simd.iota(self.length) == 0).select(initial, self.roll(1)).scan(combine)
        for values in self.slots:
            for distance in (1, 2, 4, 8, 16)[: (self.length - 1).bit_length()]:
                earlier = warp.shuffle(values, warp.lane() - distance)
                values = warp.where(warp.lane() >= distance, combine(earlier, values), values)
            slots.append(combine(warp.shuffle(slots[-1], SIZE - 1), values) if slots else values)
        return self._padded(slots)

    def _countable(self) -> Simd:
        """So that a sum of masks or small integers does not wrap."""
        return self.to(Int32) if self.dtype.bits < 32 and not self.dtype.is_float else self

    def sum(self) -> Scalar:
        return self._countable().reduce(operator.add)

    def cumsum(self) -> Simd:
        return self._countable().scan(operator.add)

    def max(self) -> Scalar:
        """NaN if any element is, as in NumPy."""
        return self.reduce(math.maximum)

    def min(self) -> Scalar:
        return self.reduce(math.minimum)

    def any(self) -> Bool:
        return cast(Bool, lanes().any(functools.reduce(operator.or_, self.to(Bool).slots)))

    def all(self) -> Bool:
        return ~(~self.to(Bool)).any()

    __add__, __radd__ = elementwise_operator(operator.add)
    __sub__, __rsub__ = elementwise_operator(operator.sub)
    __mul__, __rmul__ = elementwise_operator(operator.mul)
    __truediv__, __rtruediv__ = elementwise_operator(operator.truediv)
    __floordiv__, __rfloordiv__ = elementwise_operator(operator.floordiv)
    __mod__, __rmod__ = elementwise_operator(operator.mod)
    __pow__, __rpow__ = elementwise_operator(operator.pow)
    __and__, __rand__ = elementwise_operator(operator.and_)
    __or__, __ror__ = elementwise_operator(operator.or_)
    __xor__, __rxor__ = elementwise_operator(operator.xor)
    __lshift__, __rlshift__ = elementwise_operator(operator.lshift)
    __rshift__, __rrshift__ = elementwise_operator(operator.rshift)
    __lt__, __gt__ = elementwise_operator(operator.lt)
    __le__, __ge__ = elementwise_operator(operator.le)
    __eq__: Operator = elementwise_operator(operator.eq)[0]  # type: ignore[assignment]
    __ne__: Operator = elementwise_operator(operator.ne)[0]  # type: ignore[assignment]

    def __neg__(self) -> Simd:
        return self.map(operator.neg)

    def __pos__(self) -> Simd:
        return self.map(operator.pos)

    def __abs__(self) -> Simd:
        return self.map(abs)

    def __invert__(self) -> Simd:
        return self.map(operator.invert)

    __torch_function__ = REFUSES_TORCH

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> Simd:
        if method != "__call__" or options:
            return cast(Simd, NotImplemented)
        return self.__elementwise__(ufunc, *(x[()] if isinstance(x, np.ndarray) else x for x in operands))

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function in (np.where, np.clip) and not options:
            return self.__elementwise__(function, *operands)
        if function in (np.sum, np.cumsum, np.max, np.min, np.any, np.all, np.roll):
            return getattr(Simd, function.__name__)(*operands, **options)
        return NotImplemented

    def __array__(self, dtype: np.dtype[np.generic] | None = None, copy: bool | None = None) -> NDArray[np.generic]:
        if is_building():
            raise lanes().error("a Simd in a kernel has no NumPy array")
        return np.concatenate(self.slots, dtype=dtype)[: self.length]

    def __bool__(self) -> bool:
        raise lanes().error("a Simd has no single truth value. Use any(), all() or select().")

    def __repr__(self) -> str:
        return f"Simd({self.dtype}, {self.length})" if is_building() else f"Simd({np.asarray(self)})"
