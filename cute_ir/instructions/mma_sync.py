"""A warp's MMA on registers."""

from __future__ import annotations

from ..atoms import MmaSyncAtom
from ..dtypes import DType, Uint32
from .declaration import Collective, Effects, Instruction, placeholders, ptx_type


def word_type(dtype: DType) -> DType:
    """The type of a 32-bit register that holds such elements."""
    return dtype if dtype.bits == 32 else Uint32


def mma(atom: MmaSyncAtom) -> Instruction:
    """Operands: the words of A, of B and of the old sums."""
    sums = (word_type(atom.accumulator),) * (atom.accumulator.bits // 8)
    b_words = atom.k * atom.dtype.bits // 128
    counts = (len(sums), 2 * b_words, b_words, len(sums))
    registers = ", ".join(placeholders(sum(counts[:at]), count) for at, count in enumerate(counts))
    types = ".".join((ptx_type(atom.accumulator), *atom.ptx_types, ptx_type(atom.accumulator)))
    ptx = f"mma.sync.aligned.m16n8k{atom.k}.row.col.{types} {registers};"
    operands = (Uint32,) * (3 * b_words) + sums
    return Instruction("mma.sync", ptx, sums, operands, atom.targets, Effects.ORDERED, Collective.WARP)
