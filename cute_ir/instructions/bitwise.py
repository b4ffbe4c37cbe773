"""Instructions that move bits between the lanes of a word, and carry them between words."""

from __future__ import annotations

from ..types.dtypes import DType, Uint32
from .declaration import Effects, Instruction, ptx_type


def reverse_bits(dtype: DType) -> Instruction:
    return Instruction("brev", f"brev.b{dtype.bits} $0, $1;", (dtype,), (dtype,), effects=Effects.PURE)


def multiply_high(dtype: DType) -> Instruction:
    return Instruction("mul.hi", f"mul.hi.{ptx_type(dtype)} $0, $1, $2;", (dtype,), (dtype,) * 2, effects=Effects.PURE)


def carry_chain(operation: str, words: int) -> Instruction:
    """An add or a sub of two numbers of so many words. The last result is 0 unless the last word carries or borrows.

    It is one statement, since nothing tells the compilers of the carry flag.
    """
    steps = [
        f"{operation}{'c' * (word > 0)}.cc.u32 word{word}, ${words + 1 + word}, ${2 * words + 1 + word};"
        for word in range(words)
    ]
    steps += [f"{operation}c.u32 ${words}, 0, 0;", *(f"mov.u32 ${word}, word{word};" for word in range(words))]
    ptx = f"{{ .reg .u32 {', '.join(f'word{word}' for word in range(words))}; {' '.join(steps)} }}"
    return Instruction(f"{operation}c", ptx, (Uint32,) * (words + 1), (Uint32,) * (2 * words), effects=Effects.PURE)
