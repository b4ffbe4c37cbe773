"""The 32 threads that run together."""

from __future__ import annotations

from typing import Any

from cute_ir.arithmetic import as_scalar, assume
from cute_ir.dtypes import Scalar, Uint32, integer_type
from cute_ir.instructions import barriers, threads
from cute_ir.memory import reinterpret

from . import thread

__all__ = ["SIZE", "elect", "index", "lane", "shuffle", "sync", "uniform"]

SIZE = 32


def lane() -> Scalar:
    position: Scalar = thread.index() % SIZE
    return position


def index() -> Scalar:
    """The warp's position in its block. The whole warp must call it."""
    return uniform(thread.index() // SIZE)


def _exchange(mode: str, value: Any, operand: Any) -> Scalar:
    scalar = as_scalar(value)
    dtype = type(scalar)
    if dtype.bits >= 32:
        return reinterpret([threads.shuffle(mode)(word, operand) for word in reinterpret([scalar], Uint32)], dtype)[0]
    narrow = integer_type(dtype.bits, False) if dtype.is_float else dtype
    moved: Scalar = threads.shuffle(mode)(scalar.bitcast(narrow), operand)
    return moved.to(narrow).bitcast(dtype)


def shuffle(value: Any, source_lane: Any) -> Scalar:
    """`value` as the given lane holds it."""
    return _exchange("idx", value, source_lane)


def uniform(value: Any) -> Scalar:
    """Lane 0's `value`. Knowing that all lanes agree, the compiler keeps it in a uniform register."""
    scalar = as_scalar(value)
    if scalar.constant is not None:
        return scalar
    return assume(shuffle(scalar, 0), scalar.divisor, scalar.low, scalar.high)


def elect() -> Scalar:
    """True in exactly one lane. The whole warp must call it."""
    chosen: Scalar = threads.ELECT()
    return chosen


def sync() -> None:
    barriers.SYNC_WARP()
