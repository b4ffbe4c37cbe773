"""The same bits in another form: scalars packed into vectors, and narrow numbers as their codes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import KernelError
from ..ir.core import Value, define
from . import arithmetic
from .dtypes import Bool, DType, Scalar, Uint8, Uint32


class Vector(Value):
    """Scalars side by side, as one access or one register holds them."""

    __slots__ = ("count", "dtype")

    dtype: DType
    count: int

    @classmethod
    def unknown(cls, dtype: DType, count: int) -> Vector:
        vector = cls.fresh()
        vector.dtype, vector.count = dtype, count
        return vector


def pack(values: Sequence[Scalar]) -> Scalar | Vector:
    return values[0] if len(values) == 1 else define(Vector.unknown(type(values[0]), len(values)), "pack", *values)


def unpack(value: Scalar | Vector) -> list[Scalar]:
    if isinstance(value, Scalar):
        return [value]
    return [define(value.dtype.unknown(), "extract", value, index=index) for index in range(value.count)]


def scalar_or_vector(dtype: DType, count: int) -> Scalar | Vector:
    return dtype.unknown() if count == 1 else Vector.unknown(dtype, count)


def code_of(value: Scalar) -> Scalar:
    """The bits of a narrow number, as a Uint8."""
    return define(Uint8.unknown(1, 0, 15), "convert", value) if value.bits == 4 else arithmetic.bitcast(value, Uint8)


def from_code(code: Any, dtype: DType) -> Scalar:
    """The narrow number with these low bits."""
    return define(dtype.unknown(), "convert" if dtype.bits == 4 else "bitcast", arithmetic.convert(code, Uint8))


class Nibble(NamedTuple):
    """Four bits of a Uint32, counted from the lowest."""

    word: Scalar
    index: int  # type: ignore[assignment]


def nibble_of(value: Scalar) -> Nibble | None:
    """Where a 4-bit value lies, if it was cut from a word. Conversions then work on that word as a whole."""
    for _ in range(2):  # to a byte, and from that to 4 bits
        if value.op is None or value.op.name != "convert":
            return None
        value = value.op.operands[0]
    if type(value) is not Uint32:
        return None
    if value.op is not None and value.op.name == "shr" and value.op.operands[1].constant in range(0, 32, 4):
        return Nibble(value.op.operands[0], value.op.operands[1].constant // 4)
    return Nibble(value, 0)


def reinterpret(values: Sequence[Scalar], dtype: DType) -> list[Scalar]:
    """The same bits as values of another type, lowest first."""
    if type(values[0]) is dtype:
        return list(values)
    if len(values) * values[0].bits % dtype.bits or Bool in (dtype, type(values[0])):
        raise KernelError(f"cannot reinterpret {len(values)} values of {type(values[0])} as whole values of {dtype}")
    if values[0].bits == dtype.bits == 4:
        return [from_code(code_of(value), dtype) for value in values]
    if values[0].bits == 4:
        codes = list(map(code_of, values))
        return reinterpret([low | high << 4 for low, high in zip(codes[::2], codes[1::2], strict=True)], dtype)
    if dtype.bits == 4 and values[0].bits >= 32:
        words = reinterpret(values, Uint32)
        return [from_code(word >> shift if shift else word, dtype) for word in words for shift in range(0, 32, 4)]
    if dtype.bits == 4:
        return [from_code(byte >> shift, dtype) for byte in reinterpret(values, Uint8) for shift in (0, 4)]
    taken, made = max(dtype.bits // values[0].bits, 1), max(values[0].bits // dtype.bits, 1)
    groups = (pack(values[start : start + taken]) for start in range(0, len(values), taken))
    return [value for group in groups for value in unpack(define(scalar_or_vector(dtype, made), "bitcast", group))]
