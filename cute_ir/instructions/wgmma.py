"""Hopper's warpgroup MMA."""

from __future__ import annotations

from ..atoms.warps import WgmmaAtom
from ..targets import HOPPER_ONLY
from ..types.dtypes import Bool, DType, Uint32, Uint64
from .declaration import Collective, Effects, Instruction, placeholders, ptx_type
from .mma_sync import word_type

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


def mma(atom: WgmmaAtom, transposed: tuple[bool, bool]) -> Instruction:
    """Operands: the accumulators, A (a descriptor or four registers), B's descriptor, and whether to accumulate."""
    sums = (word_type(atom.accumulator),) * (atom.n * atom.accumulator.bits // 64)
    a_types = (Uint32,) * 4 if atom.a_in_registers else (Uint64,)
    a_at = 2 * len(sums)
    b_at = a_at + len(a_types)
    a = placeholders(a_at, 4) if atom.a_in_registers else f"${a_at}"
    signs = (1, 1) if atom.dtype.is_float else ()
    majors = transposed[atom.a_in_registers :] if atom.dtype.bits == 16 else ()
    flags = "".join(f", {int(flag)}" for flag in (*signs, *majors))
    shape, types = "m{}n{}k{}".format(*atom.shape_mnk), ".".join((ptx_type(atom.accumulator), *atom.ptx_types))
    ptx = (
        f"wgmma.mma_async.sync.aligned.{shape}.{types} {placeholders(0, len(sums))}, {a}, ${b_at}, ${b_at + 1}{flags};"
    )
    operands = (*sums, *a_types, Uint64, Bool)
    return Instruction("wgmma.mma_async", ptx, sums, operands, HOPPER_ONLY, Effects.MEMORY, _GROUP, len(sums))
