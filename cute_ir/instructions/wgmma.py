"""Hopper's warpgroup MMA."""

from __future__ import annotations

from ..dtypes import Bool, DType, Uint32, Uint64
from ..targets import HOPPER_ONLY
from .declaration import Collective, Effects, Instruction, placeholders, ptx_type

_GROUP = Collective.WARPGROUP

FENCE = Instruction("wgmma.fence", "wgmma.fence.sync.aligned;", targets=HOPPER_ONLY, collective=_GROUP)
COMMIT = Instruction("wgmma.commit_group", "wgmma.commit_group.sync.aligned;", targets=HOPPER_ONLY, collective=_GROUP)


def wait(pending: int) -> Instruction:
    ptx = f"wgmma.wait_group.sync.aligned {pending};"
    return Instruction("wgmma.wait_group", ptx, targets=HOPPER_ONLY, collective=_GROUP)


def pin_registers(dtype: DType, count: int) -> Instruction:
    """No PTX at all: it keeps the compiler from moving a use of these registers across a fence or a wait."""
    types = (dtype,) * count
    return Instruction("pin registers", "", types, types, effects=Effects.ORDERED, in_place=count)


def mma(n: int, dtype: DType, accumulator: DType, a_in_registers: bool, transposed: tuple[bool, bool]) -> Instruction:
    """Operands: the accumulators, A (a descriptor or four registers), B's descriptor, and whether to accumulate."""
    sums = (accumulator,) * (n // 2)
    a_types = (Uint32,) * 4 if a_in_registers else (Uint64,)
    a_at = 2 * len(sums)
    b_at = a_at + len(a_types)
    a = placeholders(a_at, 4) if a_in_registers else f"${a_at}"
    flags = ", ".join(str(int(flag)) for flag in (1, 1, *transposed[a_in_registers:]))
    types = ".".join(map(ptx_type, (accumulator, dtype, dtype)))
    opcode = f"wgmma.mma_async.sync.aligned.m64n{n}k16.{types}"
    ptx = f"{opcode} {placeholders(0, len(sums))}, {a}, ${b_at}, ${b_at + 1}, {flags};"
    operands = (*sums, *a_types, Uint64, Bool)
    return Instruction("wgmma.mma_async", ptx, sums, operands, HOPPER_ONLY, Effects.MEMORY, _GROUP, len(sums))
