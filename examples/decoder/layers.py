"""One layer of the model as kernels. On a few tokens the linear layers are `decode_linear`, and else `gemm`.

A step of decoding at batch 1 is then four launches for a layer, and its attention:

    decode_qkv       RMSNorm, the projection, RoPE and the write to the cache
    decode_linear    attention's projection and the residual
    decode_linear    RMSNorm, the gate and up projections and SwiGLU
    decode_linear    the down projection and the residual

Quantised weights go through `weight_only_gemm` at any number of tokens, with RMSNorm and RoPE as launches of their own.
"""

import functools
import operator
from typing import NamedTuple

from cute_py import kernels

FEW_TOKENS = 4
MOST_WIDTH = 32768


class Layer(NamedTuple):
    """Matrices are (outputs, inputs), as in the checkpoint. What a model lacks is None."""

    attention_norm: object
    qkv: object
    q_norm: object
    k_norm: object
    attention_out: object
    mlp_norm: object
    up: object
    gate: object
    down: object
    qkv_bias: object = None
    attention_out_bias: object = None
    up_bias: object = None
    gate_bias: object = None
    down_bias: object = None
    experts: object = None  # in place of `up`, `gate` and `down`


def present(*biases):
    return [bias for bias in biases if bias is not None]


def add(*terms):
    return functools.reduce(operator.add, terms)


def swiglu(up, gate, *biases):
    if biases:
        up, gate = up + biases[0], gate + biases[1]
    return kernels.silu(gate) * up


def has_few_tokens(x):
    tokens, width = x.shape
    return tokens <= FEW_TOKENS and width % 8 == 0 and width <= MOST_WIDTH


def is_quantized(weight):
    return isinstance(weight, kernels.Int4Weights | kernels.BlockScaled)


def project(x, weight, epilogue=None, *inputs, gate=None, norm=None, eps=0.0, **options):
    """`epilogue(rmsnorm(x, norm) @ weight.T, *inputs)`."""
    if has_few_tokens(x) and not is_quantized(weight):
        fused = {"gate": gate, "norm": norm, "eps": eps}
        return kernels.decode_linear(x, weight, epilogue, *inputs, **fused, constant_weights=True, **options)
    out = options.pop("out", None)
    x = x if norm is None else kernels.rmsnorm(x, norm, eps, **options)
    if is_quantized(weight):
        return kernels.weight_only_gemm(x, weight, epilogue, *inputs, gate=gate, out=out, **options)
    return kernels.gemm(x, weight.T, epilogue, *inputs, gate=None if gate is None else gate.T, out=out, **options)


def project_qkv(layer, hidden, eps, options):
    biases = present(layer.qkv_bias)
    return project(hidden, layer.qkv, add if biases else None, *biases, norm=layer.attention_norm, eps=eps, **options)


def fill_cache(layer, hidden, rope_tables, paged, positions, eps, options):
    """Appends the keys and values of `hidden` to `paged`, and returns (batch, tokens, heads + 2 × KV heads, size)."""
    (cos, sin), (keys, values, table) = rope_tables, paged
    qkv = project_qkv(layer, hidden, eps, options).reshape(*positions.shape, -1, keys.shape[-1])
    norms = {"q_norm": layer.q_norm, "k_norm": layer.k_norm, "eps": eps}
    return kernels.rope_and_append(qkv, cos, sin, keys, values, table, positions, **norms, **options)


def next_queries(layer, hidden, rope_tables, paged, positions, eps, options):
    """The same for one token of each sequence. It returns only the queries, as (batch, heads, size)."""
    (cos, sin), (keys, values, table) = rope_tables, paged
    # No CTA of `decode_qkv` has a whole head to normalise.
    if layer.q_norm is not None or is_quantized(layer.qkv) or not has_few_tokens(hidden):
        return fill_cache(layer, hidden, rope_tables, paged, positions, eps, options)[:, 0, : -2 * keys.shape[2]]
    fused = {"bias": layer.qkv_bias, "norm": layer.attention_norm, "eps": eps, "constant_weights": True}
    return kernels.decode_qkv(hidden, layer.qkv, cos, sin, keys, values, table, positions[:, 0], **fused, **options)


def finish_layer(layer, hidden, attended, eps, options):
    """All that follows attention. It adds to `hidden` in place."""

    def add_to_hidden(x, weight, bias):
        project(x, weight, add, hidden, *present(bias), out=hidden, **options)

    add_to_hidden(attended.reshape(len(hidden), -1), layer.attention_out, layer.attention_out_bias)
    if layer.experts:
        router, gate_up, down, k, renormalize = layer.experts
        x = kernels.rmsnorm(hidden, layer.mlp_norm, eps, **options)
        kernels.moe(x, router, gate_up, down, k, renormalize=renormalize, residual=hidden, out=hidden, **options)
        return
    biases, fused = present(layer.up_bias, layer.gate_bias), {"gate": layer.gate, "norm": layer.mlp_norm, "eps": eps}
    add_to_hidden(project(hidden, layer.up, swiglu, *biases, **fused, **options), layer.down, layer.down_bias)
