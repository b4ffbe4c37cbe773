"""A job: one call that launches kernels on random input, and the check of its result. `cute-build` runs jobs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import numpy.typing as npt

import ctm_py as ctm

__all__ = ["HostArray", "Job", "RandomInput", "UsageError", "aligned", "aligned_zeros", "chosen", "configured", "wide"]

HostArray = np.ndarray[Any, Any]
T = TypeVar("T")


class UsageError(Exception):
    """The command line asks for something that does not exist."""


@dataclass(frozen=True)
class Job:
    """`call` takes a launch's options and returns the results. `expected` gives them in higher precision.

    An element may be off by `roundings` units in its last place, and by as much of the root mean square of all.
    """

    name: str
    call: Callable[..., Any]
    expected: Callable[[], Any] | None = None
    roundings: float = 2

    @staticmethod
    def calling(function: Callable[..., object], /, *args: object, **kwargs: object) -> Job:
        return Job(function.__name__, functools.partial(function, *args, **kwargs))

    def expecting(self, expected: Callable[[], object], roundings: float = 2) -> Job:
        return replace(self, expected=expected, roundings=roundings)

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


def _compare(got: HostArray, wanted: HostArray, roundings: float) -> tuple[HostArray, float]:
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


def wide(array: npt.ArrayLike) -> HostArray:
    """In f64, for a reference."""
    return np.asarray(array).astype(np.float64)


def chosen(option: str, value: str, choices: Mapping[str, T]) -> T:
    """What the value of a -D option stands for."""
    if value not in choices:
        raise UsageError(f"-D {option} is one of {', '.join(choices)}, not {value!r}.")
    return choices[value]


def configured(config: T, **options: int | tuple[int, ...]) -> T:
    """A dataclass with the -D options that were given, being neither 0 nor ()."""
    given = {name: value for name, value in options.items() if value}
    for name, value in given.items():
        if isinstance(value, tuple) and len(value) != len(default := getattr(config, name)):
            raise UsageError(f"-D {name} has {len(default)} extents, as {'x'.join(map(str, default))}.")
    return replace(config, **given)  # type: ignore[type-var]


class RandomInput:
    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def __call__(self, shape: int | tuple[int, ...], dtype: ctm.DTypeLike) -> HostArray:
        element = ctm.as_dtype(dtype)
        values: HostArray
        if element.is_float:
            values = self._generator.standard_normal(shape, np.float32)
        else:
            values = self._generator.integers(max(element.min, -100), min(element.max, 100), shape, endpoint=True)
        return aligned(values.astype(element.numpy))


def aligned(values: HostArray) -> HostArray:
    """A row-major copy in `aligned_zeros`."""
    array = aligned_zeros(values.shape, values.dtype)
    array[...] = values
    return array


def aligned_zeros(shape: int | tuple[int, ...], dtype: npt.DTypeLike) -> HostArray:
    """A kernel is specialised on alignment, so a build must not depend on where NumPy puts an array."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 256, np.uint8)
    start = -memory.ctypes.data % 256
    return np.ndarray(shape, dtype, memory, start)
