"""The memory-bound library kernels as jobs. A build serves any number of rows, of lengths near the given one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import ctm_py as ctm

from .. import kernels
from . import row_references as exact
from .jobs import Job, RandomInput, UsageError, aligned_zeros

_REDUCTIONS: dict[str, Any] = {
    "add": (operator.add, np.sum),
    "max": (ctm.math.maximum, np.max),
    "min": (ctm.math.minimum, np.min),
}
_F32_ROUNDINGS = 16  # the sums and the hardware's approximations show only in f32


def _job(kernel: Callable[..., Any], reference: Callable[[], Any], dtype: str, *args: Any, **keywords: Any) -> Job:
    roundings = _F32_ROUNDINGS if ctm.as_dtype(dtype).bits >= 32 else 1
    return Job(kernel.__name__, functools.partial(kernel, *args, **keywords), reference, roundings)


def softmax(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """exp(x) / sum(exp(x)) for rows of n"""
    x = RandomInput()((rows, n), dtype)
    return _job(kernels.softmax, lambda: exact.softmax(x), dtype, x)


def rmsnorm(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096, residual: bool = False) -> Job:
    """x / sqrt(mean(x²) + eps) * weight for rows of n; with residual, of x + residual, which it also stores"""
    random = RandomInput()
    x, added, weight = random((rows, n), dtype), random((rows, n), dtype), random(n, dtype)
    if not residual:
        return _job(kernels.rmsnorm, lambda: exact.rmsnorm(x, weight), dtype, x, weight)
    return _job(
        kernels.rmsnorm, lambda: (exact.rmsnorm(x + added, weight), x + added), dtype, x, weight, residual=added
    )


def layernorm(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias for rows of n"""
    random = RandomInput()
    x, weight, bias = random((rows, n), dtype), random(n, dtype), random(n, dtype)
    return _job(kernels.layernorm, lambda: exact.layernorm(x, weight, bias), dtype, x, weight, bias)


def swiglu(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """silu(gate) * up, which are the halves of rows of 2n"""
    x = RandomInput()((rows, 2 * n), dtype)
    return _job(kernels.swiglu, lambda: exact.swiglu(x[:, :n], x[:, n:]), dtype, x)


def rope(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    tokens: int = 19,
    heads: int = 8,
    head_size: int = 128,
    interleaved: bool = False,
) -> Job:
    """rotary embedding of (tokens, heads, head_size), by a position for each token and tables in f32"""
    random = RandomInput()
    x, (cos, sin) = random((tokens, heads, head_size), dtype), random((2, tokens, head_size // 2), "f32")
    positions = aligned_zeros((tokens, 1), np.int64)
    positions[::-1, 0] = range(tokens)

    def reference() -> Any:
        return exact.rope(x, cos[positions], sin[positions], interleaved)

    return _job(kernels.rope, reference, dtype, x, cos, sin, positions, interleaved=interleaved)


def reduce(target: ctm.Target, *, op: str = "add", dtype: str = "f32", rows: int = 37, n: int = 4096) -> Job:
    """add, max or min along rows of n"""
    if op not in _REDUCTIONS:
        raise UsageError(f"-D op is one of {', '.join(_REDUCTIONS)}, not {op!r}.")
    x, (function, reference) = RandomInput()((rows, n), dtype), _REDUCTIONS[op]
    wide = np.float64 if ctm.as_dtype(dtype).is_float else x.dtype
    return _job(kernels.reduce, lambda: reference(x.astype(wide), axis=-1).astype(wide), dtype, function, x)


def transpose(target: ctm.Target, *, dtype: str = "bf16", m: int = 200, n: int = 328) -> Job:
    """a row-major copy of the transpose of an m by n matrix"""
    x = RandomInput()((m, n), dtype)
    return Job("transpose", functools.partial(kernels.transpose, x), lambda: x.T, roundings=0)


ROW_RECIPES: tuple[Callable[..., Job], ...] = (softmax, rmsnorm, layernorm, swiglu, rope, reduce, transpose)
