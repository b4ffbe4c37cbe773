"""The refusal of an array framework's function that is given a kernel's run-time value."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from ..ir.core import refuse

REMEDY = (
    "In a kernel, use Python's operators, ctm.math (ctm.math.exp and so on), ctm.where, and a fragment's sum and max. "
    "A tensor gives its values with .load()."
)


def cannot_compute(function: str, value: type) -> str:
    return f"{function} runs on the host, and cannot take a kernel's run-time {value.__name__}"


def _refuse_torch(cls: type, /, function: Callable[..., object], *arguments: object, **options: object) -> NoReturn:
    refuse(cannot_compute(f"torch's `{getattr(function, '__name__', function)}`", cls), REMEDY)


# A class's `__torch_function__`, which torch calls in place of any function that is given an instance.
REFUSES_TORCH: object = classmethod(_refuse_torch)
