"""How far a kernel may unroll. Without these, an endless iterator would trace until memory ran out."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any, NoReturn

from cute_ir.ir.core import refuse

from .records import records

OPS = "operations"
BRANCHES = "run-time branches and loops"
TURNS = "turns of unrolled loops"
CALLS = "inlined calls"
ITEMS = "items of compile-time iterables"
LIMITS = {OPS: 1 << 18, BRANCHES: 10_000, TURNS: 1 << 19, CALLS: 1 << 18, ITEMS: 1 << 21}


def exceeded(what: str) -> NoReturn:
    refuse(
        f"this unrolls to more than {LIMITS[what]:,} {what}, the limit for a kernel",
        "Loop over `range` (in a generator, `ctm.runtime_range`), which is not unrolled, and compute large tables "
        "outside the kernel.",
    )


def spend(what: str, amount: int = 1) -> None:
    if trace := records():
        trace.spent[what] += amount
        if trace.spent[what] > LIMITS[what]:
            exceeded(what)


def _counted(item: Any) -> Any:
    """All iterators share one count, or nested ones would multiply the limit.

    It is not that of ranges, since `sum(i for i in range(n))` takes each item from both.
    """
    if trace := records():
        trace.iterated += 1
        if trace.iterated > LIMITS[ITEMS]:
            exceeded(ITEMS)
    return item


def bounded(iterable: Any) -> Any:
    """The same items, for a loop that the tracer does not drive, with a refusal after the last that is allowed."""
    if isinstance(iterable, Iterator) or (isinstance(iterable, range) and iterable[LIMITS[ITEMS] :]):
        return map(_counted, iterable)
    if isinstance(iterable, range | tuple | list):
        spend(ITEMS, len(iterable))
    elif getattr(type(iterable), "__iter__", None) and not isinstance(iterable, Sized | type):
        return bounded(iter(iterable))
    return iterable
