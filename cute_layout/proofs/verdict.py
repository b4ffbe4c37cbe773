"""The answer of a proof, and the table of addresses that proofs about threads read."""

from __future__ import annotations

from dataclasses import dataclass

from ..arrays import Array, offsets_at, require_static
from ..errors import LayoutError
from ..structure import rank, size
from ..swizzle import AnyLayout

ENUMERATION_LIMIT = 1 << 22


@dataclass(frozen=True)
class Counterexample:
    """`thread` is the index along the first mode and `value` along the others. `address` is in elements.

    `other` is the (thread, value) that it collides with. Where nothing reaches `address`, thread and value are None.
    """

    thread: int | None
    value: int | None
    address: int
    other: tuple[int, int] | None = None


@dataclass(frozen=True)
class Verdict:
    """True if the property holds. `reason` is a clause that can go into an error message."""

    holds: bool
    reason: str
    counterexample: Counterexample | None = None

    def __bool__(self) -> bool:
        return self.holds

    def __str__(self) -> str:
        return self.reason


def thread_and_value(layout: AnyLayout, index: int) -> tuple[int, int]:
    value, thread = divmod(index, size(layout, 0) if rank(layout) else 1)
    return thread, value


def every_offset(layout: AnyLayout) -> Array:
    import numpy as np

    require_static(layout, "this proof")
    if size(layout) > ENUMERATION_LIMIT:
        raise LayoutError(f"this proof has to try every index of {layout}, and its limit is {ENUMERATION_LIMIT}")
    return offsets_at(layout, np.arange(size(layout), dtype=np.int64))


def address_table(layout: AnyLayout, tv: AnyLayout | None = None) -> Array:
    """[thread, value] -> layout(tv(thread, value)). Without `tv`, the layout's own first mode is the threads."""
    require_static(layout, "this proof")
    accessor = layout if tv is None else tv
    table = every_offset(accessor)
    if tv is not None:
        if table.size and not 0 <= table.min() <= table.max() < size(layout):
            raise LayoutError(f"the threads {tv} reach outside the {size(layout)} elements of {layout}")
        table = offsets_at(layout, table)
    threads = size(accessor, 0) if rank(accessor) else 1
    return table.reshape((threads, table.size // max(threads, 1)), order="F")
