"""Math on run-time scalars. 16-bit floats are computed in f32 and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cute_ir import numeric
from cute_ir.dtypes import Scalar
from cute_ir.instructions import floats

from .tracing.calls import stands_in_for

__all__ = ["cos", "erf", "exp", "fma", "log", "sin", "sqrt", "tanh"]


def _instruction(opcode: str, *numbers: Any) -> Scalar:
    dtype, operands = numeric.widened(*numbers)
    return dtype(floats.elementary(opcode, type(operands[0]), len(operands))(*operands))


def _like_python(name: str, on_device: Callable[..., Scalar] | None = None) -> Callable[..., Any]:
    """`math.<name>`, which in a kernel also takes run-time values."""
    on_host = getattr(math, name)

    @stands_in_for(on_host)
    def function(*numbers: Any) -> Any:
        if not any(isinstance(number, Scalar) for number in numbers):
            return on_host(*numbers)
        return on_device(*numbers) if on_device else numeric.library_function(name, *numbers)

    function.__name__, function.__doc__ = name, on_host.__doc__
    return function


def fma(a: Any, b: Any, c: Any) -> Scalar:
    """a * b + c, rounded once. The operators alone are never fused."""
    return _instruction("fma.rn", a, b, c)


sqrt = _like_python("sqrt", lambda x: _instruction("sqrt.rn", x))
cos, erf, exp, log, sin, tanh = map(_like_python, ("cos", "erf", "exp", "log", "sin", "tanh"))
