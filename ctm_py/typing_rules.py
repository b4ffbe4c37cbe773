"""The type that a function of scalars returns, found without building a kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from cute_ir.errors import KernelError
from cute_ir.ir.core import Module, Parameter, builder
from cute_ir.targets import TARGETS
from cute_ir.types.arithmetic import as_scalar
from cute_ir.types.dtypes import NUMBERS, DType, as_dtype
from cute_ir.types.hints import DTypeLike

from .interop.recorder import forbid_replay, forbid_symbols
from .runtime.cache.reads import Reads
from .tracing.calls import callee
from .tracing.entry import trace_function

_MOST_KNOWN = 4096
_known: dict[Hashable, DType] = {}


def result_type(function: Callable[..., object], *dtypes: DTypeLike) -> DType:
    """The element type of `function`'s result on run-time scalars of these types."""
    reads = Reads([function, *dtypes])
    if known := _known.get(reads.key):
        return known
    forbid_symbols()
    found: list[DType] = []

    def probe() -> None:
        scalars = [as_dtype(dtype).unknown() for dtype in dtypes]
        builder().module.parameters += [Parameter("", scalar, None) for scalar in scalars]
        result = callee(function)(*scalars)
        if not isinstance(result, NUMBERS):
            raise KernelError(f"the function must return one number, not {type(result).__name__}")
        found.append(type(as_scalar(result)))

    trace_function(Module("probe", TARGETS["sm_120a"], block=(1, 1, 1)), probe, lambda: ([], {}))
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    if reads.is_current():
        _known[reads.key] = found[-1]
    else:
        forbid_replay()
    return found[-1]
