"""`ctm.math.fast`: the hardware's approximations in f32, one instruction each, and two for `exp` and `log`.

They are good to about 2^-21, and `tanh` to 2^-11. All but `tanh` flush subnormal inputs and results to zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cute_ir import KernelError
from cute_ir.types import numeric
from cute_ir.types.arithmetic import as_scalar
from cute_ir.types.dtypes import Float64, Scalar
from cute_ir.types.hints import NumberLike

from .hints import Binary, Unary
from .mapping import generic

__all__ = ["cos", "divide", "exp", "exp2", "log", "log2", "reciprocal", "rsqrt", "sin", "sqrt", "tanh"]


def _approximation(
    name: str, opcode: str, on_host: Callable[..., Any], before: float | None = None, after: float | None = None
) -> Callable[..., Any]:
    def on_device(*numbers: NumberLike) -> Scalar:
        dtype, (first, *rest) = numeric.widened(*(as_scalar(x) if isinstance(x, Scalar) else x for x in numbers))
        if dtype is Float64:
            raise KernelError(
                f"fast.{name} has only f32's precision", remedy=f"Convert to Float32, or use ctm.math.{name}."
            )
        result = numeric.by_instruction(opcode, first * before if before else first, *rest)
        return dtype(result * after if after else result)

    return generic(name, on_device, on_host)


exp2: Unary = _approximation("exp2", "ex2.approx.ftz", np.exp2)
exp: Unary = _approximation("exp", "ex2.approx.ftz", np.exp, before=math.log2(math.e))
log2: Unary = _approximation("log2", "lg2.approx.ftz", np.log2)
log: Unary = _approximation("log", "lg2.approx.ftz", np.log, after=math.log(2))
sqrt: Unary = _approximation("sqrt", "sqrt.approx.ftz", np.sqrt)
rsqrt: Unary = _approximation("rsqrt", "rsqrt.approx.ftz", lambda x: 1 / np.sqrt(x))
reciprocal: Unary = _approximation("reciprocal", "rcp.approx.ftz", lambda x: np.divide(1, x))
divide: Binary = _approximation("divide", "div.approx.ftz", np.divide)
sin: Unary = _approximation("sin", "sin.approx.ftz", np.sin)
cos: Unary = _approximation("cos", "cos.approx.ftz", np.cos)
tanh: Unary = _approximation("tanh", "tanh.approx", np.tanh)
