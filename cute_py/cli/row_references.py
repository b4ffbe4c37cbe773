"""What the row kernels compute, in NumPy and f64. Only checks use it."""

from __future__ import annotations

from typing import Any

import numpy as np


def _wide(*arrays: Any) -> list[Any]:
    return [np.asarray(array).astype(np.float64) for array in arrays]


def softmax(x: Any) -> Any:
    (x,) = _wide(x)
    with np.errstate(invalid="ignore"):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)


def rmsnorm(x: Any, weight: Any = 1, eps: float = 1e-6) -> Any:
    x, weight = _wide(x, weight)
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight


def layernorm(x: Any, weight: Any = 1, bias: Any = 0, eps: float = 1e-5) -> Any:
    x, bias = _wide(x, bias)
    return rmsnorm(x - x.mean(-1, keepdims=True), weight, eps) + bias


def swiglu(gate: Any, up: Any) -> Any:
    gate, up = _wide(gate, up)
    return gate / (1 + np.exp(-gate)) * up


def rope(x: Any, cos: Any, sin: Any, interleaved: bool = False) -> Any:
    x, cos, sin = _wide(x, cos, sin)
    pairs = np.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x
