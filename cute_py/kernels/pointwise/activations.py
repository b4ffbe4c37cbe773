"""Activations for epilogues and `elementwise`, on the hardware's approximate instructions. They return f32."""

from __future__ import annotations

import math

import ctm_py as ctm


def gelu(value: ctm.Number) -> ctm.Scalar:
    """The tanh form, as torch's `approximate="tanh"`."""
    x, scale = ctm.Float32(value), math.sqrt(2 / math.pi)
    half = 0.5 * x
    return ctm.math.fma(half, ctm.math.fast.tanh(x * ctm.math.fma(x * x, 0.044715 * scale, scale)), half)


def silu(value: ctm.Number) -> ctm.Scalar:
    x = ctm.Float32(value)
    return x * ctm.math.fast.reciprocal(1 + ctm.math.fast.exp(-x))
