"""Traces a whole kernel, and turns whatever goes wrong into an error at the user's line."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from cute_ir.errors import KernelError
from cute_ir.ir.core import Module
from cute_ir.ir.output import plain_text
from cute_ir.types.dtypes import NUMBERS, Scalar
from cute_layout import LayoutError

from ..errors import BrokenContract
from . import runtime
from .advice import advice_on
from .calls import callee, set_runtime
from .generators import closing_generators
from .merging import DifferentMemory
from .refusals import user_line
from .snapshots import Snapshot
from .state import UNSET, assign
from .trace import PathEnded, Trace, without_edges

set_runtime(runtime)


def _explain(error: BaseException, trace: Trace) -> KernelError:
    source = user_line(error) or trace.module.source
    if isinstance(error, KernelError):
        error.source, error.cause = error.source or source, plain_text(error.cause)
        error.remedy = plain_text(error.remedy)
        return error
    if name := trace.dropped_variable(error):
        reason, where = trace.dropped[name]
        if isinstance(reason, DifferentMemory):
            cause = f"`{name}` cannot be rebound under the run-time control flow at {where}: it {reason}"
            return KernelError(cause, source, reason.remedy(name))
        return KernelError(
            f"`{name}` has no value here: after the run-time control flow at {where} it {reason}",
            source,
            "Give it a value of the same kind on every path, and before any loop that changes it.",
        )
    if advice := advice_on(error):
        return KernelError(advice.cause, source, advice.remedy)
    cause = str(error) if isinstance(error, LayoutError) else f"{type(error).__name__}: {error}"
    remedy = "It was raised under run-time control flow, where every path is traced. Use `assert` to check at run time."
    return KernelError(
        plain_text(cause), source, remedy if trace.failure is error and not isinstance(error, LayoutError) else ""
    )


def _forget_runtime_values(outside: Snapshot, trace: Trace) -> None:
    """Globals and captured objects that took run-time values get back those that every thread started from."""
    for owner, key, (first, last) in outside.differences([Snapshot((), outside)]):
        became_runtime = isinstance(first, NUMBERS) and isinstance(last, Scalar)
        is_gone = first is UNSET or (last is UNSET and isinstance(owner, list))
        if became_runtime or ((id(owner), key) in trace.carried_slots and not is_gone):
            assign(owner, key, first)


def trace_function(
    module: Module, function: Callable[..., Any], arguments: Callable[[], tuple[list[Any], dict[str, Any]]]
) -> Module:
    """Fills the module. `arguments` adds the kernel's parameters to it, and returns what `function` takes."""
    trace, outside = Trace(module), Snapshot(())
    try:
        with trace.active(), closing_generators(trace), contextlib.suppress(PathEnded):
            args, kwargs = arguments()
            outside = trace.kept(Snapshot((function, args, kwargs)))
            if callee(function)(*args, **kwargs) is not None:
                raise KernelError("a kernel returns nothing", remedy="Write its results to a cute.TensorMut.")
        if trace.failure is not None:  # the kernel caught it, but half a branch cannot be traced on
            raise trace.failure
        if trace.refusals:
            raise trace.refusals[0]
    except BrokenContract:
        raise
    except Exception as error:
        # What fails after a hidden refusal may fail only because of it.
        first = trace.refusals[0] if trace.refusals else error
        refusal = _explain(first, trace)
        raise refusal from (None if refusal is first else first)
    finally:
        _forget_runtime_values(outside, trace)
    module.body = without_edges(module.body)
    return module
