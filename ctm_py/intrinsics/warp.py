"""The 32 threads that run together.

The whole warp must reach a shuffle, a vote or a `sync`, unless `mask` has a bit for each of the lanes that do.
A shuffle's `width` cuts the warp into runs of that many lanes, each of which exchanges by itself.
"""

from __future__ import annotations

from typing import Any

from cute_ir import KernelError
from cute_ir.instructions import barriers, threads
from cute_ir.ir.core import builder
from cute_ir.ir.memory import code_of, from_code, reinterpret
from cute_ir.types.arithmetic import as_scalar, assume
from cute_ir.types.dtypes import NUMBERS, Scalar, Uint32, integer_type

from ..numbers.mapping import elementwise
from . import thread

__all__ = [
    "SIZE",
    "all",
    "any",
    "ballot",
    "elect",
    "index",
    "lane",
    "shuffle",
    "shuffle_down",
    "shuffle_up",
    "shuffle_xor",
    "sync",
    "uniform",
]

SIZE = 32


def lane() -> Scalar:
    position: Scalar = thread.index() % SIZE
    return position


def index() -> Scalar:
    """The warp's position in its block. The whole warp must call it."""
    return uniform(thread.index() // SIZE)


def _members(mask: Any) -> tuple[Any, ...]:
    return () if mask is None else (mask,)


def _exchange(mode: str, value: Any, operand: Any, width: int, mask: Any) -> Any:
    if width not in (1, 2, 4, 8, 16, 32):
        raise KernelError(f"a shuffle's width is a power of two up to 32, not {width!r}")
    if not isinstance(value, NUMBERS):
        return elementwise(lambda item: _exchange(mode, item, operand, width, mask), value)

    def moved(word: Scalar) -> Any:
        return threads.shuffle(mode, width, mask is not None)(word, operand, *_members(mask))

    scalar = as_scalar(value)
    dtype = type(scalar)
    if dtype.bits >= 32:
        return reinterpret(list(map(moved, reinterpret([scalar], Uint32))), dtype)[0]
    if dtype.is_narrow:
        return from_code(moved(code_of(scalar)), dtype)
    bits = integer_type(dtype.bits, False) if dtype.is_float else dtype
    return moved(scalar.bitcast(bits)).to(bits).bitcast(dtype)


def shuffle(value: Any, source_lane: Any, width: int = SIZE, mask: Any = None) -> Any:
    """`value` as the given lane holds it. The lane is taken modulo `width`."""
    return _exchange("idx", value, source_lane, width, mask)


def shuffle_xor(value: Any, lane_bits: Any, width: int = SIZE, mask: Any = None) -> Any:
    """`value` as lane `lane() ^ lane_bits` holds it."""
    return _exchange("bfly", value, lane_bits, width, mask)


def shuffle_up(value: Any, distance: Any, width: int = SIZE, mask: Any = None) -> Any:
    """`value` as lane `lane() - distance` holds it, or this lane's own if there is none. `distance` is 0 to 31."""
    return _exchange("up", value, distance, width, mask)


def shuffle_down(value: Any, distance: Any, width: int = SIZE, mask: Any = None) -> Any:
    """`value` as lane `lane() + distance` holds it, or this lane's own if there is none. `distance` is 0 to 31."""
    return _exchange("down", value, distance, width, mask)


def _vote(mode: str, condition: Any, mask: Any) -> Scalar:
    result: Scalar = threads.vote(mode, mask is not None)(condition, *_members(mask))
    return result


def any(condition: Any, mask: Any = None) -> Scalar:
    return _vote("any", condition, mask)


def all(condition: Any, mask: Any = None) -> Scalar:
    return _vote("all", condition, mask)


def ballot(condition: Any, mask: Any = None) -> Scalar:
    """A Uint32 with a bit for each lane in which the condition holds."""
    return _vote("ballot", condition, mask)


def uniform(value: Any) -> Scalar:
    """Lane 0's `value`. Knowing that all lanes agree, the compiler keeps it in a uniform register."""
    scalar = as_scalar(value)
    if scalar.constant is not None:
        return scalar
    first: Scalar = shuffle(scalar, 0)
    return assume(first, scalar.divisor, scalar.low, scalar.high)


def elect() -> Scalar:
    """True in exactly one lane. The whole warp must call it."""
    chosen: Scalar = threads.ELECT() if builder().module.target in threads.ELECT.targets else lane() == 0
    return chosen


def sync(mask: Any = None) -> None:
    """Waits for its lanes, and makes their earlier writes visible to each other."""
    (barriers.SYNC_WARP if mask is None else barriers.SYNC_LANES)(*_members(mask))
