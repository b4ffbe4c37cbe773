"""`decode_linear`: a linear layer on a few tokens, with RMSNorm before it and any epilogue after."""

from __future__ import annotations

from typing import Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from ..matmul.config import epilogue_inputs
from ..pointwise.call import ScalarFunction, identity
from .operands import checked_config, optional_vector, token_view, weight_view
from .product import VECTOR, ProjectionConfig, RowProducts


@ctm.kernel
def linear_kernel(
    x: cute.Tensor,
    weight: cute.Tensor,
    gate: cute.Tensor | None,
    norm: cute.Tensor | None,
    out: cute.TensorMut,
    *inputs: cute.Tensor,
    eps: ctm.Float32,
    epilogue: ctm.Const[ScalarFunction],
    tokens: ctm.Const[int],
    constant_weights: ctm.Const[bool],
    config: ctm.Const[ProjectionConfig],
) -> None:
    """A CTA takes neighbouring outputs. With a gate, half of its rows are the gate's."""
    matrices = [matrix.require_multiple(VECTOR) for matrix in (weight, gate) if matrix is not None]
    (outputs, depth), each = weight.shape, config.rows // len(matrices)
    ctm.require_tensor(x, shape=(tokens, depth))
    ctm.require_tensor(matrices[-1], shape=weight.shape)
    if norm is not None:
        ctm.require_tensor(norm, shape=(depth,))
    for tensor in (out, *inputs):
        ctm.require_tensor(tensor, shape=(tokens, outputs))
    ctm.require(each * tokens <= config.threads, "a CTA needs a thread for each of its results")
    ctm.launch_with(grid=cute.ceil_div(outputs, each))
    first = ctm.block.index() * each
    rows = [matrix[min(first + row, outputs - 1), :] for matrix in matrices for row in ctm.static_range(each)]
    products = RowProducts(rows, norm, constant_weights, config)

    token, row = divmod(ctm.thread.index(), each)
    has_result, extras = (token < tokens) & (first + row < outputs), [tensor.dtype(0) for tensor in inputs]
    if has_result:  # early, so that the epilogue does not wait for them
        extras = [tensor[token, first + row] for tensor in inputs]
    products.multiply(x, tokens)
    if has_result:
        results = [products.result(part * each + row, token, eps) for part in ctm.static_range(len(matrices))]
        out[token, first + row] = epilogue(*results, *extras)


@library.function(needs=["mma.sync"])
def decode_linear(
    x: ctm.ArrayT,
    weight: ctm.Array,
    epilogue: ScalarFunction | None = None,
    *inputs: ctm.Array,
    gate: ctm.Array | None = None,
    norm: ctm.Array | None = None,
    eps: float = 1e-6,
    constant_weights: bool = False,
    out: ctm.ArrayT | None = None,
    out_dtype: ctm.DTypeLike | None = None,
    config: ProjectionConfig | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """`epilogue(x @ weight.T, *inputs)` for `x` of up to 4 tokens, accumulated in f32.

    With `norm`, `x` is first `rmsnorm(x, norm, eps)`. With `gate`, it is `epilogue(x @ weight.T, x @ gate.T, *inputs)`.
    `constant_weights` promises that the kernel before this one in the stream writes none of `weight`, `gate` and
    `norm`, which are then read while it still runs. `options` are those of a launch.
    """
    source = token_view(x)
    (tokens, depth), weights = source.shape, weight_view(weight, "weight", source)
    gates = None if gate is None else weight_view(gate, "gate", source, weights.shape[0])
    gains, shape = optional_vector(norm, "norm", depth), (tokens, weights.shape[0])
    extras = epilogue_inputs(epilogue, inputs, shape, gated=gate is not None)
    config = checked_config(config, depth)
    out, result = host.output(out, "out", shape, source, out_dtype)
    host.require_one_device(x=source, weight=weights, gate=gates, norm=gains, out=result)
    if not result.size:
        return out
    with host.written_safely(result, options, in_place=extras, apart=[source, weights, gates, gains]) as written:
        linear_kernel.launch(
            *(source, weights, gates, gains, written, *extras),
            eps=eps,
            epilogue=epilogue or identity,
            tokens=tokens,
            constant_weights=bool(constant_weights),
            config=config,
            **options,
        )
    return out
