"""Errors that Python itself would not have raised. One that a handler hides still ends the trace."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from cute_ir.source import SourceLine, is_user_module
from cute_ir.types.dtypes import Bool, Scalar

from .ranges import Range
from .records import records


def user_line(error: BaseException) -> SourceLine | None:
    frames = list(traceback.walk_tb(error.__traceback__))
    lines = (
        SourceLine(f.f_code.co_filename, n)
        for f, n in reversed(frames)
        if is_user_module(f.f_globals.get("__name__", ""))
    )
    return next(lines, None)


def holds_scalar(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(holds_scalar, value))
    return isinstance(value, Scalar | Range)


def sample(value: Any) -> Any:
    """What Python would have in the place of a run-time value."""
    if isinstance(value, Scalar):
        return True if type(value) is Bool else 1.0 if value.is_float else 1
    if type(value) in (tuple, list):
        return type(value)(map(sample, value))
    return range(2) if isinstance(value, Range) else value


def note_unless_pythons(error: Exception, function: Callable[..., Any], operands: Sequence[Any]) -> None:
    """`len(x)` fails for any number, and a handler may rely on that. `Fraction(x)` fails only for a run-time one."""
    trace = records()
    if trace is None or user_line(error) or not holds_scalar(operands):
        return
    with contextlib.suppress(Exception):
        try:
            function(*map(sample, operands))
        except type(error):
            return
    trace.refusals.append(error)
