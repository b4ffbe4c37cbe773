"""`range` as a run-time loop, and `static_range` as an unrolled one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cute_ir import arithmetic
from cute_ir.dtypes import Bool, DType, Int32, Integer, Scalar, integer_type
from cute_ir.errors import KernelError


def static_range(*bounds: int) -> Sequence[int]:
    """Like `range`, but a loop over it is unrolled, and its index is a Python integer."""
    return tuple(range(*bounds))


@dataclass(frozen=True)
class Range:
    """A run-time loop over `item(i)` for i in `range(start, stop, step)`."""

    start: Any
    stop: Any
    step: Any = 1
    item: Callable[[Any], Any] | None = None
    unroll: int | None = None

    def map(self, function: Callable[[Any], Any]) -> Range:
        """The loop over `function` of each item. An object whose `__iter__` returns one can be looped over."""
        from .calls import callee

        inner = self.item
        return replace(self, item=lambda index: callee(function)(inner(index) if inner else index))

    def __iter__(self) -> Range:
        return self

    def __next__(self) -> Any:
        raise KernelError(
            "a range with run-time bounds can only be the subject of a `for` statement",
            remedy="Write the loop out, in a function whose source is in a file or a notebook.",
        )

    def __reversed__(self) -> Range:
        count, dtype = self.trip_count(), self.index_type()
        last = dtype(count - 1) * self.step + self.start
        indices = Range(0, count, unroll=self.unroll).map(lambda done: last - dtype(done) * self.step)
        return indices.map(self.item) if self.item else indices

    def enumerated(self, first: Any) -> Range:
        dtype = self.index_type()

        def numbered(done: Scalar) -> tuple[Any, Any]:
            index = dtype(done) * self.step + self.start
            return dtype(done) + first, self.item(index) if self.item else index

        return Range(0, self.trip_count(), item=numbered, unroll=self.unroll)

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


def runtime_range(*bounds: Any, unroll: int | None = None) -> Range:
    """A run-time loop, as `range` is in a kernel. `unroll=1` keeps the compiler from unrolling it."""
    if not 1 <= len(bounds) <= 3:
        raise TypeError(f"range expected 1 to 3 arguments, got {len(bounds)}")
    checked = [bound if isinstance(bound, Integer | Bool) else bound.__index__() for bound in map(_integer, bounds)]
    start, stop, step = (0, *checked, 1) if len(checked) == 1 else (*checked, 1)[:3]
    return Range(start, stop, step, unroll=unroll)


def _integer(bound: Any) -> Any:
    if isinstance(bound, float) or (isinstance(bound, Scalar) and bound.is_float):
        raise TypeError(f"range needs integers, not {type(bound).__name__}")
    return bound


def builtin_range(*bounds: Any) -> range | Range:
    return runtime_range(*bounds) if any(isinstance(b, Scalar) for b in bounds) else range(*bounds)
