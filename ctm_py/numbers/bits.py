"""Integer instructions that no operator stands for."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cute_ir import KernelError
from cute_ir.instructions import bitwise, floats
from cute_ir.types.arithmetic import as_scalar
from cute_ir.types.dtypes import Bool, Integer, Scalar, Uint32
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
        probes = [byte | int(f"{byte:08b}"[::-1], 2) << 8 | byte << 24 for byte in floats.LOOKUP_INPUTS]
        found = function(*probes)
        table = found & 0xFF if isinstance(found, int) else -1
        expected = table | int(f"{table & 0xFF:08b}"[::-1], 2) << 8 | -(table & 1) & 0xFF_0000 | table << 24
        if table < 0 or found & 0xFFFF_FFFF != expected:
            raise KernelError("lop3's function combines its three arguments with &, |, ^ and ~, and nothing else")
    if type(table) is not int or not 0 <= table <= 0xFF:
        raise KernelError(f"lop3 takes a function or a truth table from 0 to 255, not {function!r}")
    return Uint32(floats.lookup(table)(*(_word(word, "lop3") for word in (a, b, c))))


def prmt(a: Index, b: Index, selector: Sequence[int] | Index) -> Uint32:
    """Four of the bytes of `a`, which are 0 to 3, and of `b`, which are 4 to 7. Adding 8 gives copies of a byte's sign.

    `selector` lists them from the lowest byte of the result up, or is a word with one in each of its low four nibbles.
    """
    if isinstance(selector, Sequence):
        if len(selector) != 4 or not all(type(byte) is int and 0 <= byte < 16 for byte in selector):
            raise KernelError(f"prmt's selector lists four compile-time numbers from 0 to 15, not {selector!r}")
        selector = sum(byte << 4 * at for at, byte in enumerate(selector))
    return Uint32(floats.PERMUTE_BYTES(*(_word(word, "prmt") for word in (a, b, selector))))


def _integer(value: Index, function: str) -> Scalar:
    number = as_scalar(value)
    if not isinstance(number, Integer) or number.bits < 32:
        raise KernelError(f"{function} takes integers of 32 or 64 bits, not {type(number)}")
    return number


def brev(value: Index) -> Scalar:
    """The 32 or 64 bits of an integer in reverse order, as the same type."""
    number = _integer(value, "brev")
    result: Scalar = bitwise.reverse_bits(type(number))(number)
    return result


def mul_hi(a: Index, b: Index) -> Scalar:
    """The high half of the whole product of two integers of one type. A Python number takes the other's type."""
    dtype = type(_integer(a if isinstance(a, Scalar) else b, "mul_hi"))
    for factor in (a, b):
        fits = (
            type(factor) is dtype
            if isinstance(factor, Scalar)
            else isinstance(factor, int) and dtype.min <= factor <= dtype.max
        )
        if not fits:
            given = type(factor) if isinstance(factor, Scalar) else repr(factor)
            raise KernelError(f"mul_hi takes two integers of one type, not {dtype} and {given}", remedy="Convert one.")
    result: Scalar = bitwise.multiply_high(dtype)(a, b)
    return result


def _chain(operation: str, a: Sequence[Index], b: Sequence[Index]) -> tuple[list[Uint32], Bool]:
    name = f"{operation}c"
    if not isinstance(a, Sequence) or not isinstance(b, Sequence) or len(a) != len(b) or not a:
        raise KernelError(f"{name} takes two lists of as many words, the lowest first")
    *words, carry = bitwise.carry_chain(operation, len(a))(*(_word(word, name) for word in (*a, *b)))
    return words, Bool(carry != 0)


def addc(a: Sequence[Index], b: Sequence[Index]) -> tuple[list[Uint32], Bool]:
    """The sum of two numbers that are lists of 32-bit words, the lowest first, and whether the last word carries."""
    return _chain("add", a, b)


def subc(a: Sequence[Index], b: Sequence[Index]) -> tuple[list[Uint32], Bool]:
    """As `addc`, for `a - b` and whether it borrows."""
    return _chain("sub", a, b)
