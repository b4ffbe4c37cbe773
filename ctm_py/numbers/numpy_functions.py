"""What `math.*` and NumPy's element-wise functions do in a kernel when an argument is a run-time value."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cute_ir import KernelError
from cute_ir.types import arithmetic
from cute_ir.types.dtypes import DTYPES, Bool, Scalar
from cute_ir.types.numeric import to_integer

from ..tracing.calls import stands_in_for
from ..tracing.trace import current_trace
from . import math as device_math
from .mapping import elementwise, is_runtime

_WITH_A_DOMAIN = {getattr(math, name) for name in "sqrt log log2 log10 log1p pow asin acos acosh atanh".split()}


def _register(original: Callable[..., Any], on_device: Callable[..., Any]) -> None:
    @stands_in_for(original)
    def function(*operands: Any, **options: Any) -> Any:
        if not any(map(is_runtime, operands)):
            return original(*operands, **options)
        if options:
            raise KernelError(f"{original.__name__} of a run-time value takes no `{next(iter(options))}=`")
        if original in _WITH_A_DOMAIN:
            current_trace().raises_only_in_python(ValueError)
        return on_device(*operands)


def _sign(x: Scalar) -> Scalar:
    return arithmetic.select(x > 0, 1, arithmetic.select(x < 0, -1 if x.is_float or x.is_signed else 0, abs(x)))


def _logarithm(x: Any, base: Any = None) -> Any:
    return device_math.log(x) if base is None else device_math.log(x) / device_math.log(base)


def _truncated_remainder(a: Any, b: Any) -> Any:
    if arithmetic.computed_type(a, b).is_float:
        return device_math.fmod(a, b)
    rest = a % b
    return arithmetic.select((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


_OF_SCALARS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.fmod: _truncated_remainder,
    np.power: operator.pow,
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.absolute: abs,
    np.fabs: lambda x: abs(x * 1.0),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: device_math.reciprocal(x) if x.is_float else type(x)(1 / x),
    np.sign: _sign,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
    np.logical_and: lambda a, b: Bool(a) & Bool(b),
    np.logical_or: lambda a, b: Bool(a) | Bool(b),
    np.logical_xor: lambda a, b: Bool(a) ^ Bool(b),
    np.logical_not: lambda x: ~Bool(x),
    np.where: arithmetic.select,
    np.round: lambda x: device_math.rint(x),
    math.fabs: lambda x: abs(x * 1.0),
    math.floor: lambda x: to_integer(device_math.floor(x)),
    math.ceil: lambda x: to_integer(device_math.ceil(x)),
    math.trunc: to_integer,
    math.log: _logarithm,
    **dict.fromkeys((math.degrees, np.degrees, np.rad2deg), lambda x: x * (180 / math.pi)),
    **dict.fromkeys((math.radians, np.radians, np.deg2rad), lambda x: x * (math.pi / 180)),
    **{dtype.numpy.type: dtype for dtype in DTYPES.values() if dtype.bits != 4},
}


def _reduction(name: str, values: Any, *axis: Any) -> Any:
    if axis:
        raise KernelError(f"np.{name} of run-time values takes no axis", remedy=f"Call the fragment's own `{name}`.")
    return getattr(values, name)()


for _name in ("sum", "max", "min", "argmax", "argmin"):
    _register(getattr(np, _name), functools.partial(_reduction, _name))
for _name in device_math.__all__:
    for _original in (getattr(math, _name, None), getattr(np, _name, None)):
        if callable(_original):
            _register(_original, getattr(device_math, _name))
_register(np.clip, device_math.clamp)
for _original, _function in _OF_SCALARS.items():
    _register(_original, functools.partial(elementwise, _function))
