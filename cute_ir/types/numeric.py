"""Operations that need an instruction of their own or a libdevice function."""

from __future__ import annotations

from typing import Any

from ..ir.core import define
from . import arithmetic
from .dtypes import BFloat16, DType, Float32, Float64, Int32, Int64, Integer, Scalar, integer_type


def to_float(value: Scalar, dtype: DType) -> Scalar:
    if isinstance(value, Float64) and issubclass(dtype, Float64):
        return define(dtype.unknown(), "alias", value)
    if dtype is not Float32 and value.is_float and value.bits < 32:
        value = arithmetic.convert(value, Float32)
    if dtype is BFloat16 and not value.is_float:
        value = arithmetic.convert(value, Float32)
    return define(dtype.unknown(), "convert", value)


def float_to_integer(value: Scalar, dtype: DType) -> Scalar:
    from ..instructions import floats

    wide = arithmetic.convert(value, arithmetic.promote_types(type(value), Float32))
    whole = floats.truncate(type(wide), integer_type(max(dtype.bits, 32), dtype.is_signed))(wide)
    if dtype.bits == 64 or wide.bits == 64:  # these forms turn NaN into the sign bit alone
        whole = arithmetic.select(wide == wide, whole, 0)
    if dtype.bits < 32:
        whole = arithmetic.minimum(arithmetic.maximum(whole, dtype.min), dtype.max)
    return arithmetic.convert(whole, dtype)


def to_integer(value: Scalar) -> Scalar:
    """`int(value)`: an Int64 for a 64-bit float, and an Int32 for any other."""
    return value if isinstance(value, Integer) else Int64(value) if value.bits == 64 else Int32(value)


def widened(*numbers: Any) -> tuple[DType, list[Scalar]]:
    """The type of a math function's result, and its arguments as f32 or f64."""
    dtype = arithmetic.computed_type(*numbers)
    if not dtype.is_float:
        dtype = Float64 if dtype.bits == 64 else Float32
    wide = arithmetic.promote_types(dtype, Float32)
    return dtype, [arithmetic.convert(arithmetic.convert(number, dtype), wide) for number in numbers]


def by_instruction(opcode: str, *numbers: Any) -> Scalar:
    """An instruction such as `sqrt.rn`, in f32 or f64."""
    from ..instructions import floats

    dtype, operands = widened(*numbers)
    return arithmetic.convert(floats.elementary(opcode, type(operands[0]), len(operands))(*operands), dtype)


def count_bits(opcode: str, value: Scalar) -> Scalar:
    """`popc` or `clz` of the value's bits, taken as 32 or 64 of them."""
    from ..instructions import floats

    bits = arithmetic.convert(value, integer_type(value.bits, False))
    width = max(value.bits, 32)
    count: Scalar = floats.count_bits(opcode, width)(bits)
    return arithmetic.assume(count, low=0, high=width)


def library_function(name: str, *numbers: Any) -> Scalar:
    """The libdevice function of that C name."""
    dtype, operands = widened(*numbers)
    wide = type(operands[0])
    symbol = f"__nv_{name}f" if wide is Float32 else f"__nv_{name}"
    return arithmetic.convert(define(wide.unknown(), "call", *operands, symbol=symbol), dtype)


def float_divmod(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The remainder is exact and has the divisor's sign; the quotient is the whole number that goes with it."""
    dtype, (x, y) = widened(a, b)
    rest = library_function("fmod", x, y)
    crosses = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = library_function("rint", (x - rest) / y - crosses)
    quotient = arithmetic.select(quotient == 0, library_function("copysign", 0.0, x / y), quotient)
    rest = library_function("copysign", arithmetic.select(crosses, rest + y, rest), y)
    return arithmetic.convert(arithmetic.select(y == 0, x / y, quotient), dtype), arithmetic.convert(rest, dtype)
