"""`lop3` and `prmt`: any bitwise function of three words, and any four bytes of two."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cute_ir import KernelError
from cute_ir.instructions import bitwise
from cute_ir.types.dtypes import Scalar, Uint32
from cute_ir.types.hints import Index


def _word(value: Index, function: str) -> Scalar:
    if isinstance(value, Scalar) and value.bits == 32:
        return value.bitcast(Uint32)
    if isinstance(value, Scalar) or not isinstance(value, int) or not -(1 << 31) <= value < 1 << 32:
        given = type(value).__name__ if isinstance(value, Scalar) else repr(value)
        raise KernelError(f"{function} takes words of 32 bits, not {given}", remedy="Convert it with ctm.Uint32.")
    return Uint32(value)


def lop3(function: Callable[[int, int, int], int] | int, a: Index, b: Index, c: Index) -> Uint32:
    """`function(a, b, c)` in one instruction. It may use `&`, `|`, `^` and `~`, or be PTX's truth table."""
    table = function
    if callable(function):
        # Twice over, with other bits as neighbours, which tells a bitwise function from a sum or a shift.
        probes = [byte | int(f"{byte:08b}"[::-1], 2) << 8 | byte << 24 for byte in bitwise.LOOKUP_INPUTS]
        found = function(*probes)
        table = found & 0xFF if isinstance(found, int) else -1
        expected = table | int(f"{table & 0xFF:08b}"[::-1], 2) << 8 | -(table & 1) & 0xFF_0000 | table << 24
        if table < 0 or found & 0xFFFF_FFFF != expected:
            raise KernelError("lop3's function combines its three arguments with &, |, ^ and ~, and nothing else")
    if type(table) is not int or not 0 <= table <= 0xFF:
        raise KernelError(f"lop3 takes a function or a truth table from 0 to 255, not {function!r}")
    return Uint32(bitwise.lookup(table)(*(_word(word, "lop3") for word in (a, b, c))))


def prmt(a: Index, b: Index, selector: Sequence[int] | Index) -> Uint32:
    """Four of the bytes of `a`, which are 0 to 3, and of `b`, which are 4 to 7. Adding 8 gives copies of a byte's sign.

    `selector` lists them from the lowest byte of the result up, or is a word with one in each of its low four nibbles.
    """
    if isinstance(selector, Sequence):
        if len(selector) != 4 or not all(type(byte) is int and 0 <= byte < 16 for byte in selector):
            raise KernelError(f"prmt's selector lists four compile-time numbers from 0 to 15, not {selector!r}")
        selector = sum(byte << 4 * at for at, byte in enumerate(selector))
    return Uint32(bitwise.PERMUTE_BYTES(*(_word(word, "prmt") for word in (a, b, selector))))
