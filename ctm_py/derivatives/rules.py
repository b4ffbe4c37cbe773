"""The partial derivatives of each op that has them, from its result `r` and its operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cute_ir.ir.core import Op
from cute_ir.types.arithmetic import select
from cute_ir.types.dtypes import Scalar

from ..numbers import math as m

Partial = Scalar | float

_LN2, _ERF_SLOPE = math.log(2), 2 / math.sqrt(math.pi)


class Rule(NamedTuple):
    """One that `flattens` may have a slope of 0 at an infinite operand, as 1 / x has.

    One that `masks` passes some operands over, as `max` does.
    """

    operands: Sequence[Scalar]
    partials: Callable[..., Sequence[Partial]]
    flattens: bool = False
    masks: bool = False


def _extreme(r: Scalar, a: Scalar, b: Scalar) -> tuple[Partial, Partial]:
    """A tie is shared, but not with a constant: as torch's `maximum` and `clamp` have it."""
    if a.constant is not None or b.constant is not None:
        return type(r)(r == a), type(r)(r == b)
    share = select(a == b, 0.5, r == a, type(r))
    return share, 1 - share


def _power(r: Scalar, a: Scalar, b: Scalar) -> tuple[Partial, Partial]:
    return select(b == 0, 0, b * m.pow(a, b - 1)), select((a == 0) & (b >= 0), 0, r * m.log(a))


def _angle(r: Scalar, y: Scalar, x: Scalar) -> tuple[Partial, Partial]:
    length = m.hypot(x, y)
    return select(length == 0, 0, x / length / length), select(length == 0, 0, -y / length / length)


_ARITHMETIC: dict[str, Callable[..., Sequence[Partial]]] = {
    "alias": lambda r, x: [1.0],
    "convert": lambda r, x: [1.0],
    "neg": lambda r, x: [-1.0],
    "add": lambda r, a, b: [1.0, 1.0],
    "sub": lambda r, a, b: [1.0, -1.0],
    "mul": lambda r, a, b: [b, a],
    "fma.rn": lambda r, a, b, c: [b, a, 1.0],
}

# By the name of an op, of an instruction, or of a function of libdevice.
_FUNCTIONS: dict[str, Callable[..., Sequence[Partial]]] = {
    "div": lambda r, a, b: [1 / b, -r / b],
    **dict.fromkeys(("max", "min", "max.NaN", "min.NaN"), _extreme),
    "sqrt.rn": lambda r, x: [0.5 / r],
    **dict.fromkeys(("rcp.rn", "rcp.approx.ftz"), lambda r, x: [-r * r]),
    **dict.fromkeys(("rsqrt", "rsqrt.approx.ftz"), lambda r, x: [-0.5 * r * r * r]),
    **dict.fromkeys(("exp2", "ex2.approx.ftz"), lambda r, x: [r * _LN2]),
    **dict.fromkeys(("tanh", "tanh.approx"), lambda r, x: [m.fma(-r, r, 1)]),
    "lg2.approx.ftz": lambda r, x: [m.fast.reciprocal(x * _LN2)],
    "sqrt.approx.ftz": lambda r, x: [0.5 * m.fast.reciprocal(r)],
    "div.approx.ftz": lambda r, a, b: [m.fast.reciprocal(b), -r * m.fast.reciprocal(b)],
    "sin.approx.ftz": lambda r, x: [m.fast.cos(x)],
    "cos.approx.ftz": lambda r, x: [-m.fast.sin(x)],
    "exp": lambda r, x: [r],
    "expm1": lambda r, x: [m.exp(x)],
    "log": lambda r, x: [1 / x],
    "log2": lambda r, x: [1 / (x * _LN2)],
    "log10": lambda r, x: [1 / (x * math.log(10))],
    "log1p": lambda r, x: [1 / (1 + x)],
    "cbrt": lambda r, x: [1 / (3 * r * r)],
    "sin": lambda r, x: [m.cos(x)],
    "cos": lambda r, x: [-m.sin(x)],
    "tan": lambda r, x: [m.fma(r, r, 1)],
    "sinh": lambda r, x: [m.cosh(x)],
    "cosh": lambda r, x: [m.sinh(x)],
    "asin": lambda r, x: [m.rsqrt(m.fma(-x, x, 1))],
    "acos": lambda r, x: [-m.rsqrt(m.fma(-x, x, 1))],
    "atan": lambda r, x: [1 / m.fma(x, x, 1)],
    "asinh": lambda r, x: [1 / m.hypot(x, 1)],
    "acosh": lambda r, x: [m.rsqrt(x - 1) * m.rsqrt(x + 1)],
    "atanh": lambda r, x: [1 / m.fma(-x, x, 1)],
    "erf": lambda r, x: [_ERF_SLOPE * m.exp(-x * x)],
    "erfc": lambda r, x: [-_ERF_SLOPE * m.exp(-x * x)],
    "pow": _power,
    "hypot": lambda r, a, b: [select(r == 0, 0, side / r) for side in (a, b)],
    "fmod": lambda r, a, b: [1.0, m.rint((r - a) / b)],
    "atan2": _angle,
    "copysign": lambda r, a, b: [select((a < 0) != (r < 0), -1, 1, type(r)), 0.0],
}

_STEPS = {"cmp", "rint", "cvt.rzi", "cvt.rni", "cvt.rmi", "cvt.rpi"}


def name_of(op: Op) -> str:
    if op.name == "instruction":
        return str(op.attrs["instruction"].name)
    if op.name != "call":
        return op.name
    symbol: str = op.attrs["symbol"]
    if "library" in op.attrs or not symbol.startswith("__nv_"):
        return f"{symbol}()"
    return symbol.removeprefix("__nv_").removesuffix("f" if op.results[0].bits == 32 else "")


def is_flat(op: Op) -> bool:
    """Whether its derivative is 0 wherever it has one."""
    return name_of(op) in _STEPS or "stops_gradient" in op.attrs


def _operand_of_abs(op: Op) -> Scalar | None:
    """`abs` is traced as clearing the sign bit."""
    cleared = op.operands[0].op if op.name == "bitcast" else None
    if cleared is None or cleared.name != "and":
        return None
    bits, mask = cleared.operands
    if bits.op is None or bits.op.name != "bitcast" or mask.constant != (1 << mask.bits - 1) - 1:
        return None
    x: Scalar = bits.op.operands[0]
    return x if type(x) is type(op.results[0]) else None


def _is_wide_float(value: object) -> bool:
    return isinstance(value, Scalar) and value.is_float and not value.is_narrow


def rule_of(op: Op) -> Rule | None:
    if len(op.results) != 1 or not _is_wide_float(op.results[0]):
        return None
    if (x := _operand_of_abs(op)) is not None:
        return Rule([x], lambda r, x: [type(r)(x > 0) - type(r)(x < 0)], masks=True)
    name = name_of(op)
    partials = _ARITHMETIC.get(name) or _FUNCTIONS.get(name)
    if partials is None or not all(map(_is_wide_float, op.operands)):
        return None
    return Rule(op.operands, partials, flattens=name not in _ARITHMETIC, masks=partials is _extreme)
