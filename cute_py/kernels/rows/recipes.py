"""Random inputs and references, for `cute-build`. A build serves any number of rows, of lengths near the given one."""

from __future__ import annotations

import operator

import numpy as np
from numpy.typing import ArrayLike

import ctm_py as ctm
from cute_py.jobs import HostArray, Job, RandomInput, aligned, chosen, wide

from .gradients import layernorm_backward, rmsnorm_backward, softmax_backward
from .normalization import layernorm, rmsnorm, softmax
from .reduction import reduce
from .rotary import rope


def exact_softmax(x: HostArray) -> HostArray:
    with np.errstate(invalid="ignore"):
        powers = np.exp(wide(x) - wide(x).max(-1, keepdims=True))
        return wide(powers / powers.sum(-1, keepdims=True))


def exact_rmsnorm(x: HostArray, weight: ArrayLike = 1, eps: float = 1e-6) -> HostArray:
    return wide(wide(x) / np.sqrt(np.mean(wide(x) ** 2, -1, keepdims=True) + eps) * wide(weight))


def exact_layernorm(x: HostArray, weight: ArrayLike = 1, bias: ArrayLike = 0, eps: float = 1e-5) -> HostArray:
    return exact_rmsnorm(wide(x) - wide(x).mean(-1, keepdims=True), weight, eps) + wide(bias)


def exact_rope(x: HostArray, cos: HostArray, sin: HostArray, interleaved: bool = False) -> HostArray:
    x, pairs = wide(x), np.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    rotated = (x[..., first] + 1j * x[..., second]) * (wide(cos) + 1j * wide(sin))
    x[..., first], x[..., second] = rotated.real, rotated.imag
    return x


def _roundings(dtype: str) -> int:
    """Those of long reductions and of the hardware's approximations show only in f32."""
    return 16 if ctm.as_dtype(dtype).bits >= 32 else 1


def softmax_recipe(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """exp(x) / sum(exp(x)) for rows of n"""
    x = RandomInput()((rows, n), dtype)
    return Job.calling(softmax, x).expecting(lambda: exact_softmax(x), _roundings(dtype))


def rmsnorm_recipe(
    target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096, residual: bool = False
) -> Job:
    """x / sqrt(mean(x²) + eps) * weight for rows of n; with residual, of x + residual, which it also stores"""
    random = RandomInput()
    x, added, weight = random((rows, n), dtype), random((rows, n), dtype), random(n, dtype)
    if not residual:
        return Job.calling(rmsnorm, x, weight).expecting(lambda: exact_rmsnorm(x, weight), _roundings(dtype))
    job = Job.calling(rmsnorm, x, weight, residual=added)
    return job.expecting(lambda: (exact_rmsnorm(x + added, weight), x + added), _roundings(dtype))


def layernorm_recipe(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias for rows of n"""
    random = RandomInput()
    x, weight, bias = random((rows, n), dtype), random(n, dtype), random(n, dtype)
    return Job.calling(layernorm, x, weight, bias).expecting(
        lambda: exact_layernorm(x, weight, bias), _roundings(dtype)
    )


def softmax_backward_recipe(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """the gradient of x, from softmax(x) and its gradient, for rows of n"""
    gradient, x = RandomInput()((2, rows, n), dtype)
    result = aligned(exact_softmax(x).astype(x.dtype))
    y, dy, job = wide(result), wide(gradient), Job.calling(softmax_backward, gradient, result)
    return job.expecting(lambda: y * (dy - (y * dy).sum(-1, keepdims=True)), _roundings(dtype))


def _exact_norm_gradients(dy: HostArray, x: HostArray, weight: HostArray, eps: float) -> tuple[HostArray, HostArray]:
    rstd = 1 / np.sqrt(np.mean(wide(x) ** 2, -1, keepdims=True) + eps)
    n, g = wide(x) * rstd, wide(dy) * wide(weight)
    return (g - n * np.mean(g * n, -1, keepdims=True)) * rstd, (wide(dy) * n).sum(0)


def rmsnorm_backward_recipe(
    target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096, residual: bool = False
) -> Job:
    """the gradients of rmsnorm's x and weight for rows of n; with residual, it adds the gradient of the sum"""
    random = RandomInput()
    (gradient, x, added), weight = random((3, rows, n), dtype), random(n, dtype)
    d_x, d_weight = _exact_norm_gradients(gradient, x, weight, 1e-6)
    job = Job.calling(rmsnorm_backward, gradient, x, weight, residual_gradient=added if residual else None)
    return job.expecting(lambda: (d_x + wide(added) * residual, d_weight), _roundings(dtype))


def layernorm_backward_recipe(target: ctm.Target, *, dtype: str = "bf16", rows: int = 5, n: int = 4096) -> Job:
    """the gradients of layernorm's x, weight and bias for rows of n"""
    random = RandomInput()
    (gradient, x), (weight, bias) = random((2, rows, n), dtype), random((2, n), dtype)
    d_x, d_weight = _exact_norm_gradients(gradient, wide(x) - wide(x).mean(-1, keepdims=True), weight, 1e-5)
    exact = d_x - d_x.mean(-1, keepdims=True), d_weight, wide(gradient).sum(0)
    return Job.calling(layernorm_backward, gradient, x, weight, bias).expecting(lambda: exact, _roundings(dtype))


def rope_recipe(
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
    positions = aligned(np.arange(tokens, dtype=np.int64)[::-1, None])
    job = Job.calling(rope, x, cos, sin, positions, interleaved=interleaved)
    return job.expecting(lambda: exact_rope(x, cos[positions], sin[positions], interleaved), _roundings(dtype))


def reduce_recipe(target: ctm.Target, *, op: str = "add", dtype: str = "f32", rows: int = 37, n: int = 4096) -> Job:
    """add, max or min along rows of n"""
    pairs = {
        "add": (operator.add, np.add),
        "max": (ctm.math.maximum, np.maximum),
        "min": (ctm.math.minimum, np.minimum),
    }
    x, (function, reference) = RandomInput()((rows, n), dtype), chosen("op", op, pairs)
    exact = wide(x) if ctm.as_dtype(dtype).is_float else x
    job = Job.calling(reduce, function, x)
    return job.expecting(lambda: reference.reduce(exact, axis=-1).astype(exact.dtype), _roundings(dtype))
