"""`range` as a run-time loop, and `static_range` as an unrolled one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, NoReturn, SupportsIndex, TypeVar, cast

from cute_ir.ir.core import refuse
from cute_ir.types import arithmetic
from cute_ir.types.dtypes import Bool, DType, Int32, Int64, Integer, Scalar, integer_type
from cute_ir.types.hints import Condition, Index
from cute_ir.types.runtime_text import sealed

from . import limits
from .calls import callee

if TYPE_CHECKING:
    import typing_extensions

    ItemT = typing_extensions.TypeVar("ItemT", covariant=True, default=Any)
else:
    ItemT = TypeVar("ItemT", covariant=True)
ResultT = TypeVar("ResultT")


def static_range(*bounds: int) -> Sequence[int]:
    """Like `range`, but a loop over it is unrolled, and its index is a Python integer."""
    indices = range(*bounds)
    if indices[limits.LIMITS[limits.TURNS] :]:
        limits.exceeded(limits.TURNS)
    return tuple(indices)


class _Cursor:
    """Whether a loop has begun on an iterator. Where that depends on the path, the tracer makes it a Bool."""

    def __init__(self) -> None:
        self.begun: bool | Scalar = False


def _refuse_use() -> NoReturn:
    refuse(
        "a range with run-time bounds can only be the subject of a `for` statement",
        "Write the loop out, in a function whose source is in a file or a notebook.",
    )


@dataclass(frozen=True, eq=False, repr=False)
class Range(Generic[ItemT]):
    """A run-time loop over `item(i)` for i in `range(start, stop, step)`. With a cursor, it serves one loop."""

    start: Index
    stop: Index
    step: Index = 1
    item: Callable[[Any], Any] | None = None
    unroll: int | None = None
    cursor: _Cursor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it stands for a Python `range`."""
        return self.item is None and self.cursor is None

    def map(self, function: Callable[[ItemT], ResultT]) -> Range[ResultT]:
        """The loop over `function` of each item. An object whose `__iter__` returns one can be looped over."""
        inner = self.item
        mapped = replace(self, item=lambda index: callee(function)(inner(index) if inner else index))
        return cast("Range[ResultT]", mapped)

    def __iter__(self) -> Range[ItemT]:
        return self if self.cursor else replace(self, cursor=_Cursor())

    def __next__(self) -> ItemT:
        _refuse_use()

    def begin(self) -> None:
        if self.cursor and self.cursor.begun is not False:
            refuse(
                "an earlier loop has used this iterator of a run-time range, and a kernel cannot resume it",
                "Keep the position in a variable, and loop over `range(position, stop)`.",
            )
        if self.cursor:
            self.cursor.begun = True

    def has_items(self) -> Condition:
        return True if self.cursor else self.trip_count() != 0

    def __bool__(self) -> bool:
        return bool(self.has_items())

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, Range | range):
            return NotImplemented
        steps = other if isinstance(other, Range) else Range(other.start, other.stop, other.step)
        if not (self.is_plain and steps.is_plain):
            return self is other
        count = self.trip_count()
        agree = (count == 0) | ((self.start == steps.start) & ((count == 1) | (self.step == steps.step)))
        return (count == steps.trip_count()) & agree

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else equal ^ True

    def __hash__(self) -> int:
        return hash((self.start, self.stop, self.step, self.item, self.cursor))

    def __getitem__(self, index: Index) -> Scalar:
        if not self.is_plain or isinstance(index, slice):
            _refuse_use()
        index = _integer(index)
        count, dtype = Int64(self.trip_count()), self.index_type()
        place = arithmetic.select(index < 0, count + Int64(index), Int64(index))
        arithmetic.check((place >= 0) & (place < count), "range object index out of range", IndexError)
        return dtype(place) * self.step + self.start

    def index(self, value: object) -> NoReturn:
        _refuse_use()

    count = index

    def __repr__(self) -> str:
        bounds = (
            (self.start, self.stop) if type(self.step) is int and self.step == 1 else (self.start, self.stop, self.step)
        )
        return cast(str, sealed(f"{'range' if self.is_plain else 'Range'}({', '.join(map(repr, bounds))})"))

    def __reversed__(self) -> Range[ItemT]:
        if self.cursor:
            raise TypeError("an iterator is not reversible")
        count, dtype = self.trip_count(), self.index_type()
        last = dtype(count - 1) * self.step + self.start
        counted: Range[Scalar] = Range(0, count, unroll=self.unroll, cursor=_Cursor())
        indices = counted.map(lambda done: last - dtype(done) * self.step)
        return indices.map(self.item) if self.item else cast("Range[ItemT]", indices)

    def enumerated(self, first: Index) -> Range[tuple[Scalar, ItemT]]:
        dtype = self.index_type()

        def numbered(done: Scalar) -> tuple[Any, Any]:
            index = dtype(done) * self.step + self.start
            return dtype(done) + first, self.item(index) if self.item else index

        return Range(0, self.trip_count(), item=numbered, unroll=self.unroll, cursor=self.cursor or _Cursor())

    def index_type(self) -> DType:
        dtype = arithmetic.common_type(self.start, self.stop, self.step)
        return Int32 if dtype.bits < 32 else dtype

    def trip_count(self) -> Scalar:
        """Unsigned, so that it is right even where the bounds are further apart than their type can say."""
        dtype = self.index_type()
        unsigned = integer_type(dtype.bits, False)
        start, stop, step = dtype(self.start), dtype(self.stop), dtype(self.step)
        if step.low <= 0 <= step.high:
            arithmetic.check(step != 0, "range() arg 3 must not be zero")
        upward = Bool(step.low >= 0) if step.low >= 0 or step.high <= 0 else step > 0
        low, high = arithmetic.select(upward, start, stop), arithmetic.select(upward, stop, start)
        count = arithmetic.natural_divmod(unsigned(high) - unsigned(low) - 1, unsigned(abs(step)))[0] + 1
        return arithmetic.select(low < high, count, 0)

    def index_prototype(self) -> Scalar:
        """What is known of the index inside the body."""
        dtype = self.index_type()
        start, stop, step = dtype(self.start), dtype(self.stop), dtype(self.step)
        low = start.low if step.low >= 0 else min(start.low, stop.low + 1)
        high = start.high if step.high <= 0 else max(stop.high - 1, low if step.low >= 0 else start.high)
        return dtype.unknown(math.gcd(start.divisor, step.divisor) or 1, low, high)


def runtime_range(*bounds: SupportsIndex, unroll: int | None = None) -> Range[Scalar]:
    """A run-time loop, as `range` is in a kernel. `unroll=1` keeps the compiler from unrolling it."""
    if not 1 <= len(bounds) <= 3:
        raise TypeError(f"range expected 1 to 3 arguments, got {len(bounds)}")
    checked = [bound if isinstance(bound, Integer | Bool) else operator.index(bound) for bound in map(_integer, bounds)]
    start, stop, step = (0, *checked, 1) if len(checked) == 1 else (*checked, 1)[:3]
    return Range(start, stop, step, unroll=unroll)


def _integer(bound: Any) -> Any:
    if isinstance(bound, float) or (isinstance(bound, Scalar) and bound.is_float):
        raise TypeError(f"range needs integers, not {type(bound).__name__}")
    return bound


def builtin_range(*bounds: Any) -> range | Range:
    return runtime_range(*bounds) if any(isinstance(b, Scalar) for b in bounds) else range(*bounds)
