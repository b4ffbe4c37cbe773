"""Instructions that move bits between the lanes of a word."""

from __future__ import annotations

from ..types.dtypes import Uint32
from .declaration import Effects, Instruction

PERMUTE_BYTES = Instruction("prmt", "prmt.b32 $0, $1, $2, $3;", (Uint32,), (Uint32,) * 3, effects=Effects.PURE)

LOOKUP_INPUTS = 0xF0, 0xCC, 0xAA
"""A bitwise function of these is its own truth table."""


def lookup(table: int) -> Instruction:
    return Instruction(
        "lop3", f"lop3.b32 $0, $1, $2, $3, {table:#04x};", (Uint32,), (Uint32,) * 3, effects=Effects.PURE
    )
