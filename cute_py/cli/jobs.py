"""A job: one call that launches kernels on random input, and the check of its result."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import ctm_py as ctm

Array = np.ndarray[Any, Any]


class UsageError(Exception):
    """The command line asks for something that does not exist."""


@dataclass(frozen=True)
class Job:
    """`call` takes a launch's options and returns the results. `expected` gives them in higher precision.

    An element may be off by `roundings` units in its last place, and by as much of the root mean square of all.
    """

    name: str
    call: Callable[..., Any]
    expected: Callable[[], Any] | None
    roundings: float = 2

    def check(self, results: Any) -> tuple[bool, str]:
        if self.expected is None:
            return True, f"no fault, but nothing was compared. Define `{self.name}_reference` beside the kernel."
        pairs = zip(
            *(value if isinstance(value, tuple | list) else [value] for value in (results, self.expected())),
            strict=True,
        )
        worst = 0.0
        for got, wanted in pairs:
            wrong, error = _compare(got, np.asarray(wanted), self.roundings)
            if wrong.any():
                first = tuple(map(int, np.argwhere(wrong)[0]))
                return (
                    False,
                    f"WRONG in {wrong.sum()} of {wrong.size}; at {first}, {got[first]} should be {wanted[first]}",
                )
            worst = max(worst, error)
        return True, f"matches the reference (largest error {worst:.2g})"


def _compare(got: Array, wanted: Array, roundings: float) -> tuple[Array, float]:
    if got.dtype.kind in "biu":
        return got != wanted, 0.0
    ours, exact = got.astype(np.float64), wanted.astype(np.float64)
    if not roundings:
        exact = wanted.astype(got.dtype).astype(np.float64)
    finite = np.isfinite(exact)
    tolerance = roundings * float(ml_dtypes.finfo(got.dtype).eps)  # type: ignore[no-untyped-call,unused-ignore]
    typical = float(np.sqrt(np.mean(exact[finite] ** 2))) if finite.any() else 0.0
    right = np.isclose(ours, exact, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
    return ~right, float(np.abs(ours[finite] - exact[finite]).max(initial=0))


def parse_defines(texts: Sequence[str]) -> dict[str, Any]:
    """A value is a Python literal, a shape such as 128x64, or else plain text."""
    defines = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not name.isidentifier():
            raise UsageError(f"-D takes NAME=VALUE, not {text!r}.")
        try:
            defines[name] = tuple(map(int, value.split("x"))) if "x" in value else ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            defines[name] = {"true": True, "false": False}.get(value, value)
    return defines


class RandomInput:
    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def __call__(self, shape: Any, dtype: Any) -> Array:
        element = ctm.as_dtype(dtype)
        if element.is_float:
            values = self._generator.standard_normal(shape, np.float32)
        else:
            values = self._generator.integers(max(element.min, -100), min(element.max, 100), shape, endpoint=True)
        array = aligned_zeros(values.shape, element.numpy)
        array[...] = values.astype(element.numpy)
        return array


def aligned_zeros(shape: Any, dtype: Any) -> Array:
    """A kernel is specialised on alignment, so a build must not depend on where NumPy puts an array."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 256, np.uint8)
    start = -memory.ctypes.data % 256
    return np.ndarray(shape, dtype, memory, start)
