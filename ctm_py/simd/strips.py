"""Strip-mining: a loop over any number of elements, one `Simd` at a time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from cute_ir.ir.core import is_building
from cute_ir.types.hints import Index, NumberLike

from ..tracing.ranges import runtime_range
from .vector import Row, Simd


@dataclass(frozen=True, eq=False)
class Strip:
    """The `length` elements from `start` on, of `total`. The last strip may overhang."""

    start: Index
    length: int
    total: Index

    @property
    def indices(self) -> Simd:
        return Simd.iota(self.length) + self.start

    @property
    def mask(self) -> Simd:
        """True for the elements below `total`."""
        return Simd.iota(self.length) < self.total - self.start

    def load(self, memory: Row, fill: NumberLike = 0) -> Simd:
        return Simd.gather(memory, self.indices, self.mask, fill)

    def store(self, memory: Row, values: Simd) -> None:
        values.store(memory, self.start, self.mask)


def strips(total: Index, length: int, part: Index = 0, parts: Index = 1) -> Iterable[Strip]:
    """For a loop: the strips that cover `range(total)`. Warp `part` of `parts` takes every `parts`-th one."""
    if not is_building():
        return [Strip(start, length, total) for start in range(part * length, total, parts * length)]
    count = total // length + (total % length > 0)
    return runtime_range(part, count, parts).map(lambda number: Strip(number * length, length, total))
