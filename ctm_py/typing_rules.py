"""The type that a function of scalars returns, found without building a kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from cute_ir.arithmetic import as_scalar
from cute_ir.core import Module, Parameter, builder
from cute_ir.dtypes import NUMBERS, DType, as_dtype
from cute_ir.errors import KernelError
from cute_ir.targets import TARGETS

from .runtime.constants import constant_key
from .tracing.calls import callee
from .tracing.entry import trace_function

_known: dict[Hashable, DType] = {}


def result_type(function: Callable[..., Any], *dtypes: Any) -> DType:
    """The element type of `function`'s result on run-time scalars of these types."""
    key = constant_key(function), dtypes
    if key not in _known:

        def probe() -> None:
            scalars = [as_dtype(dtype).unknown() for dtype in dtypes]
            builder().module.parameters += [Parameter("", scalar, None) for scalar in scalars]
            result = callee(function)(*scalars)
            if not isinstance(result, NUMBERS):
                raise KernelError(f"the function must return one number, not {type(result).__name__}")
            _known[key] = type(as_scalar(result))

        trace_function(Module("probe", TARGETS["sm_120a"], block=(1, 1, 1)), probe, lambda: ([], {}))
    return _known[key]
