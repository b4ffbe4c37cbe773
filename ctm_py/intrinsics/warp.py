"""The 32 threads that run together.

The whole warp must reach a shuffle, a vote, a match, `redux` or `sync`, unless `mask` names the lanes that do.
A shuffle's `width` cuts the warp into runs of that many lanes, each of which exchanges by itself.
"""

from __future__ import annotations

from typing import Any, cast, overload

from cute_ir import KernelError
from cute_ir.instructions import barriers, threads
from cute_ir.ir.core import builder
from cute_ir.ir.memory import code_of, from_code, reinterpret
from cute_ir.types.arithmetic import as_scalar, assume
from cute_ir.types.dtypes import NUMBERS, Bool, Float32, Int32, Scalar, Uint32, integer_type
from cute_ir.types.hints import Condition, Index, NumberLike, ScalarT

from ..numbers.hints import ValueT
from ..numbers.mapping import elementwise
from . import thread

__all__ = [
    "SIZE",
    "active_mask",
    "all",
    "any",
    "ballot",
    "elect",
    "index",
    "lane",
    "match_all",
    "match_any",
    "redux",
    "shuffle",
    "shuffle_down",
    "shuffle_up",
    "shuffle_xor",
    "sync",
    "uniform",
]

SIZE = 32


def lane() -> Int32:
    return thread.index() % SIZE


def index() -> Int32:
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


def shuffle(value: ValueT, source_lane: Index, width: int = SIZE, mask: Index | None = None) -> ValueT:
    """`value` as the given lane holds it. The lane is taken modulo `width`."""
    return cast(ValueT, _exchange("idx", value, source_lane, width, mask))


def shuffle_xor(value: ValueT, lane_bits: Index, width: int = SIZE, mask: Index | None = None) -> ValueT:
    """`value` as lane `lane() ^ lane_bits` holds it."""
    return cast(ValueT, _exchange("bfly", value, lane_bits, width, mask))


def shuffle_up(value: ValueT, distance: Index, width: int = SIZE, mask: Index | None = None) -> ValueT:
    """`value` as lane `lane() - distance` holds it, or this lane's own if there is none. `distance` is 0 to 31."""
    return cast(ValueT, _exchange("up", value, distance, width, mask))


def shuffle_down(value: ValueT, distance: Index, width: int = SIZE, mask: Index | None = None) -> ValueT:
    """`value` as lane `lane() + distance` holds it, or this lane's own if there is none. `distance` is 0 to 31."""
    return cast(ValueT, _exchange("down", value, distance, width, mask))


def _vote(mode: str, condition: Any, mask: Any) -> Any:
    return threads.vote(mode, mask is not None)(condition, *_members(mask))


def any(condition: Condition | Index, mask: Index | None = None) -> Bool:
    return cast(Bool, _vote("any", condition, mask))


def all(condition: Condition | Index, mask: Index | None = None) -> Bool:
    return cast(Bool, _vote("all", condition, mask))


def ballot(condition: Condition | Index, mask: Index | None = None) -> Uint32:
    """A Uint32 with a bit for each lane in which the condition holds."""
    return cast(Uint32, _vote("ballot", condition, mask))


def redux(operation: str, value: NumberLike, mask: Index | None = None) -> Scalar:
    """The "add", "min", "max", "and", "or" or "xor" of the lanes' 32-bit integers, in one instruction, from sm_80.

    sm_100a also takes the "min" and "max" of `Float32`, which pass over NaN. `cute.warp_reduce` takes anything.
    """
    scalar, operations = as_scalar(value), ("add", "min", "max", "and", "or", "xor")
    if operation not in operations:
        raise KernelError(f"redux's operation is one of {', '.join(operations)}, not {operation!r}")
    if type(scalar) not in (Int32, Uint32) and not (type(scalar) is Float32 and operation in ("min", "max")):
        raise KernelError(f"there is no redux {operation} of {type(scalar)}", remedy="Use cute.warp_reduce.")
    return cast(Scalar, threads.redux(operation, type(scalar), mask is not None)(scalar, *_members(mask)))


def _match(mode: str, value: NumberLike, mask: Any) -> Uint32:
    scalar = as_scalar(value)
    if type(scalar).is_narrow:
        scalar = code_of(scalar)
    elif scalar.is_float:
        scalar = scalar.bitcast(integer_type(scalar.bits, False))
    word = integer_type(max(scalar.bits, 32), False)
    return cast(Uint32, threads.match(mode, word, mask is not None)(scalar, *_members(mask)))


def match_any(value: NumberLike, mask: Index | None = None) -> Uint32:
    """A bit for each lane whose value has the same bits as this lane's."""
    return _match("any", value, mask)


def match_all(value: NumberLike, mask: Index | None = None) -> Bool:
    """Whether the value has the same bits in every lane."""
    return Bool(_match("all", value, mask) != 0)


def active_mask() -> Uint32:
    """A bit for each lane that happens to run this together. It may lack lanes that take the same branch."""
    return cast(Uint32, threads.ACTIVE_MASK())


@overload
def uniform(value: ScalarT) -> ScalarT: ...
@overload
def uniform(value: NumberLike) -> Scalar: ...
def uniform(value: NumberLike) -> Scalar:
    """Lane 0's `value`. Knowing that all lanes agree, the compiler keeps it in a uniform register."""
    scalar = as_scalar(value)
    if scalar.constant is not None:
        return scalar
    first: Scalar = shuffle(scalar, 0)
    return assume(first, scalar.divisor, scalar.low, scalar.high)


def elect() -> Bool:
    """True in exactly one lane. The whole warp must call it."""
    chosen: Bool = threads.ELECT() if builder().module.target in threads.ELECT.targets else lane() == 0
    return chosen


def sync(mask: Index | None = None) -> None:
    """Waits for its lanes, and makes their earlier writes visible to each other."""
    (barriers.SYNC_WARP if mask is None else barriers.SYNC_LANES)(*_members(mask))
