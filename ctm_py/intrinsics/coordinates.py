"""Special registers, with what the launch contract proves about each."""

from __future__ import annotations

from cute_ir import KernelError
from cute_ir.instructions.threads import special_register
from cute_ir.types.arithmetic import assume
from cute_ir.types.dtypes import Int32


def axis_name(axis: int) -> str:
    if axis not in (0, 1, 2):
        raise KernelError(f"an axis is 0, 1 or 2, not {axis!r}")
    return "xyz"[axis]


def read_register(name: str, low: int, high: int) -> Int32:
    return Int32(low) if low == high else assume(special_register(name)(), low=low, high=high)
