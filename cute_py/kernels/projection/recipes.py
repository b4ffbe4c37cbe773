"""Random inputs and references, for `cute-build`."""

from __future__ import annotations

import operator
from typing import Unpack

import numpy as np

import ctm_py as ctm
from cute_py.jobs import HostArray, Job, RandomInput, UsageError, aligned, chosen, wide

from ..decoding.recipes import exact_rmsnorm, exact_rope_and_append, random_cache, random_tables
from ..pointwise.activations import silu
from .linear import decode_linear
from .qkv import decode_qkv


def _swiglu(up: ctm.Scalar, gate: ctm.Scalar) -> ctm.Scalar:
    return silu(gate) * up


def _weights(random: RandomInput, outputs: int, inputs: int, dtype: str) -> HostArray:
    """Scaled so that a product is about 1."""
    return aligned((random((outputs, inputs), "f32") * max(inputs, 1) ** -0.5).astype(ctm.as_dtype(dtype).numpy))


def decode_linear_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    tokens: int = 1,
    outputs: int = 50,
    inputs: int = 2048,
    norm: bool = True,
    epilogue: str = "swiglu",
    constant_weights: bool = False,
) -> Job:
    """a linear layer on up to 4 tokens, with RMSNorm before it; the epilogue is none, residual or swiglu"""
    random = RandomInput()
    x, residual, gains = (random(shape, dtype) for shape in ((tokens, inputs), (tokens, outputs), inputs))
    weight, gate = (_weights(random, outputs, inputs, dtype) for _ in range(2))
    up, gated = (exact_rmsnorm(x, gains if norm else None) @ wide(matrix).T for matrix in (weight, gate))
    choices: dict[str, tuple[tuple[object, ...], HostArray | None, HostArray]] = {
        "none": ((), None, up),
        "residual": ((operator.add, residual), None, up + wide(residual)),
        "swiglu": ((_swiglu,), gate, up * gated / (1 + np.exp(-gated))),
    }
    fused, second, expected = chosen("epilogue", epilogue, choices)
    keywords = {"gate": second, "norm": gains if norm else None, "constant_weights": constant_weights}
    return Job.calling(decode_linear, x, weight, *fused, **keywords).expecting(lambda: expected)


def decode_qkv_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    batch: int = 2,
    inputs: int = 512,
    heads: int = 2,
    kv_heads: int = 1,
    head_size: int = 64,
    page_size: int = 16,
    bias: bool = True,
    constant_weights: bool = False,
) -> Job:
    """RMSNorm, the QKV projection, RoPE and the write to a paged cache, for a token of each of up to 4 sequences"""
    if not page_size or not head_size:
        raise UsageError("-D page_size and -D head_size must be at least 1.")
    random, lengths = RandomInput(), [5 + 14 * at for at in range(batch)]
    x, gains = random((batch, inputs), dtype), random(inputs, dtype)
    weight = _weights(random, (heads + 2 * kv_heads) * head_size, inputs, dtype)
    biases = random(len(weight), dtype) if bias else None
    k_cache, v_cache, table, counts = random_cache(random, lengths, page_size, kv_heads, head_size, dtype)
    rest = *random_tables(random, max(lengths, default=0), head_size), k_cache, v_cache, table
    projected = exact_rmsnorm(x, gains) @ wide(weight).T + (0 if biases is None else wide(biases))
    qkv = projected.reshape(batch, 1, heads + 2 * kv_heads, head_size)
    turned, *filled = exact_rope_and_append(qkv, *rest, counts[:, None] - 1)
    positions = aligned(counts - 1)

    def call(**options: Unpack[ctm.LaunchOptions]) -> list[HostArray]:
        q = decode_qkv(
            x, weight, *rest, positions, bias=biases, norm=gains, constant_weights=constant_weights, **options
        )
        return [q, k_cache, v_cache]

    return Job("decode_qkv", call).expecting(lambda: [turned[:, 0, :heads], *filled])
