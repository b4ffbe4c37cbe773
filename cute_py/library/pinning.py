"""Keeps a user's function as it was at a call, since its backward traces it much later.

for scale in (2, 3):
    x = elementwise(lambda v: v * scale, x)
x.sum().backward()      # by now both lambdas would read 3
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from types import CellType, FunctionType

import ctm_py as ctm
from ctm_py.runtime.cache.reads import MISSING, Reads, cell_value


def _with_own_variables(function: FunctionType) -> FunctionType:
    """Later assignments to its globals, or to the variables that it captures, do not reach the copy."""
    values = map(cell_value, function.__closure__ or ())
    cells = tuple(CellType() if value is MISSING else CellType(value) for value in values)
    copy = FunctionType(function.__code__, dict(function.__globals__), function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


class _Pinned:
    """What the copy cannot keep, such as an attribute or a helper's global, is checked instead."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = _with_own_variables(function) if isinstance(function, FunctionType) else function
        self._reads = Reads([self._function])

    def function(self, caller: str, name: str) -> Callable[..., object]:
        is_untouched = all(read() is value for read, value in self._reads.checks)
        if not is_untouched and (self._reads.key is None or Reads([self._function]).key != self._reads.key):
            raise ctm.LaunchError(
                f"a value that `{name}` reads has changed since the call of {caller}, so its gradient would be wrong. "
                "Read the value into a variable before the call, or pass it as a tensor."
            )
        return self._function


def with_pinned_functions(backward: ctm.Backward, caller: str) -> ctm.Backward:
    def pin(arguments: Mapping[str, object]) -> Mapping[str, object]:
        kept = backward.prepares(arguments)
        return {name: _Pinned(v) if callable(v) and not isinstance(v, type) else v for name, v in kept.items()}

    def gradients(gradient: object, kept: Mapping[str, object], needed: Collection[str]) -> Mapping[str, object]:
        arguments = {name: v.function(caller, name) if isinstance(v, _Pinned) else v for name, v in kept.items()}
        return backward.gradients(gradient, arguments, needed)

    return dataclasses.replace(backward, gradients=gradients, prepares=pin)
