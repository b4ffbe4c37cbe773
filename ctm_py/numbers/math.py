"""Accurate math on run-time scalars, fragments and `Simd` vectors, and on Python numbers and NumPy arrays too.

16-bit floats are computed in f32 and rounded once. Outside its domain a function gives NaN or infinity, as in NumPy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from cute_ir.instructions import floats
from cute_ir.ir.core import builder
from cute_ir.types import arithmetic, numeric
from cute_ir.types.dtypes import Bool, Scalar, integer_type
from cute_ir.types.hints import NumberLike

from . import fast_math as fast
from .hints import Binary, Extreme, Operand, Predicate, Rounding, Ternary, Unary, ValueT
from .mapping import generic

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "clamp", "copysign", "cos", "cosh",
    "divide", "erf", "erfc", "exp", "exp2", "expm1", "fast", "floor", "fma", "fmax", "fmin", "fmod", "hypot",
    "isfinite", "isinf", "isnan", "lgamma", "log", "log1p", "log2", "log10", "maximum", "minimum", "pow", "reciprocal",
    "rint", "rsqrt", "signbit", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
]  # fmt: skip


def _library(name: str, on_host: Callable[..., Any]) -> Callable[..., Any]:
    def on_device(*numbers: NumberLike) -> Scalar:
        """libdevice's function of this name."""
        if len(numbers) != getattr(on_host, "nin", 1):
            raise TypeError(f"{name} takes {getattr(on_host, 'nin', 1)} arguments, not {len(numbers)}")
        return numeric.library_function(name, *numbers)

    return generic(name, on_device, on_host)


_unary: Callable[[str, Callable[..., object]], Unary] = _library


def _rounding(name: str, mode: str) -> Rounding:
    def on_device(x: Scalar) -> Scalar:
        """A whole number, of the argument's own type."""
        return numeric.by_instruction(f"cvt.{mode}", x) if x.is_float else x

    return generic(name, on_device, getattr(np, name))


def _extreme(opcode: str, keeps_nan: bool, a: Any, b: Any) -> Scalar:
    dtype = arithmetic.computed_type(a, b)
    if not dtype.is_float:
        return arithmetic.maximum(a, b) if opcode == "max" else arithmetic.minimum(a, b)
    if not keeps_nan:
        return numeric.by_instruction(opcode, a, b)
    if dtype.bits < 64 and builder().module.target in floats.elementary(f"{opcode}.NaN", dtype, 2).targets:
        return numeric.by_instruction(f"{opcode}.NaN", a, b)
    return arithmetic.select((a != a) | (b != b), math.nan, numeric.by_instruction(opcode, a, b))


def fused_multiply_add(a: NumberLike, b: NumberLike, c: NumberLike) -> Scalar:
    """a * b + c, rounded once. The operators alone are never fused."""
    if not arithmetic.computed_type(a, b, c).is_float:
        return arithmetic.add(arithmetic.multiply(a, b), c)
    return numeric.by_instruction("fma.rn", a, b, c)


def _signbit(x: Scalar) -> Bool:
    x = arithmetic.convert(x, arithmetic.computed_type(x))
    return (x.bitcast(integer_type(x.bits, True)) if x.is_float else x) < 0


def _copysign(size: NumberLike, sign: NumberLike) -> Scalar:
    dtype, (x, y) = numeric.widened(size, sign)
    return dtype(arithmetic.select(_signbit(y), -abs(x), abs(x)))


exp, exp2, expm1, log, log2, log10, log1p, cbrt, sin, cos, tan, sinh, cosh, tanh = (
    _unary(name, getattr(np, name))
    for name in "exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan sinh cosh tanh".split()
)
asin, acos, atan, asinh, acosh, atanh = (
    _unary(name, getattr(np, name)) for name in "asin acos atan asinh acosh atanh".split()
)
erf, erfc, lgamma = (_unary(name, np.vectorize(getattr(math, name))) for name in ("erf", "erfc", "lgamma"))
pow: Binary = _library("pow", np.float_power)
hypot: Binary = _library("hypot", np.hypot)
fmod: Binary = _library("fmod", np.fmod)
atan2: Binary = _library("atan2", np.atan2)
rsqrt = _unary("rsqrt", lambda x: 1 / np.sqrt(x))
sqrt: Unary = generic("sqrt", lambda x: numeric.by_instruction("sqrt.rn", x), np.sqrt)
reciprocal: Unary = generic("reciprocal", lambda x: numeric.by_instruction("rcp.rn", x), lambda x: np.divide(1, x))
divide: Binary = generic("divide", arithmetic.true_divide, np.divide)
fma: Ternary = generic("fma", fused_multiply_add, lambda a, b, c: a * b + c)

floor, ceil, trunc, rint = map(_rounding, ("floor", "ceil", "trunc", "rint"), ("rmi", "rpi", "rzi", "rni"))
copysign: Binary = generic("copysign", _copysign, np.copysign)
signbit: Predicate = generic("signbit", _signbit, np.signbit)
isnan: Predicate = generic("isnan", lambda x: x != x, np.isnan)
isinf: Predicate = generic("isinf", lambda x: abs(x) == math.inf, np.isinf)
isfinite: Predicate = generic("isfinite", lambda x: abs(x) < math.inf, np.isfinite)

# As in NumPy, fmax and fmin pass over a NaN, and maximum and minimum return it.
fmax: Extreme = generic("fmax", functools.partial(_extreme, "max", False), np.fmax)
fmin: Extreme = generic("fmin", functools.partial(_extreme, "min", False), np.fmin)
maximum: Extreme = generic("maximum", functools.partial(_extreme, "max", True), np.maximum)
minimum: Extreme = generic("minimum", functools.partial(_extreme, "min", True), np.minimum)


def clamp(x: ValueT, low: Operand | None, high: Operand | None) -> ValueT:
    """A NaN stays NaN. A bound of None is no bound."""
    raised = x if low is None else maximum(x, low)
    return cast(ValueT, raised if high is None else minimum(raised, high))
