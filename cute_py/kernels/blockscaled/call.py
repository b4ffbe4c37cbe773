"""`blockscaled_gemm`: checks the operands, brings them into a form that TMA takes, and launches the target's kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Unpack

import ctm_py as ctm
from cute_py import host, library
from cute_py.host import BlockScaled

from ..matmul.config import GemmConfig, epilogue_inputs, fusion_of, store_empty_products
from ..pointwise.call import ScalarFunction, identity
from .kernel import persistent_blockscaled_gemm


def choose_blockscaled_gemm(target: ctm.Target, rows: int, columns: int) -> GemmConfig:
    if target.supports("tcgen05"):
        return GemmConfig((128, 256 if columns > 128 else 128, 128), (2 if rows > 128 else 1, 1))
    return GemmConfig((128, 128, 128), (1, 1))  # scales come in chunks of 128 rows, and wider tiles leave one stage


def _check(a: BlockScaled, b: BlockScaled) -> None:
    if not isinstance(a, BlockScaled) or not isinstance(b, BlockScaled):
        kinds = f"{type(a).__name__} and {type(b).__name__}"
        raise ctm.LaunchError(f"blockscaled_gemm takes two BlockScaled matrices, such as `quantize` makes, not {kinds}")
    if (a.form.scaling, a.form.per_byte) != (b.form.scaling, b.form.per_byte):
        raise ctm.LaunchError(f"blockscaled_gemm cannot multiply {a.format} by {b.format}")
    if a.shape[1] != b.shape[1]:
        raise ctm.LaunchError(
            f"blockscaled_gemm multiplies (M, K) by (N, K), but `a` is {a.shape} and `b` is {b.shape}"
        )


def _aligned(chunks: ctm.ArrayView, options: ctm.LaunchOptions) -> ctm.ArrayView:
    if host.has_vectors(chunks):
        return chunks
    moved = host.scratch(chunks.shape, ctm.Uint8, like=chunks)._replace(dtype=chunks.dtype)
    host.copy_into(moved, chunks, options)
    return moved


def with_tensor_scales(
    operands: Sequence[object], epilogue: ScalarFunction | None, inputs: Sequence[ctm.Array], shape: tuple[int, ...]
) -> tuple[ScalarFunction | None, list[ctm.ArrayView]]:
    """The epilogue and its inputs, with the product by the operands' tensor scales before it."""
    scales = [x.tensor_scale_view() for x in operands if isinstance(x, BlockScaled)]
    factors = [view.with_layout(shape, (0,) * len(shape)) for view in scales if view is not None]
    count, then = len(factors), epilogue or identity

    def scaled(acc: ctm.Scalar, *rest: ctm.Scalar) -> ctm.Number:
        return then(acc * functools.reduce(operator.mul, rest[:count]), *rest[count:])

    return scaled if count else epilogue, [*factors, *epilogue_inputs(epilogue, inputs, shape)]


@library.function(needs=["tcgen05", "mma.sync.block_scale"])
def blockscaled_gemm(
    a: BlockScaled,
    b: BlockScaled,
    epilogue: ScalarFunction | None = None,
    *inputs: ctm.Array,
    out: ctm.ArrayT | None = None,
    out_dtype: ctm.DTypeLike | None = None,
    config: GemmConfig | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """`epilogue(a @ b.T, *inputs)` for a of (M, K) and b of (N, K), accumulated in f32, with the inputs broadcast.

    The result has the type of `out`, else `out_dtype`, else bf16. The K of `config.tile` counts bytes. `options` are
    those of a launch: `arch`, `backend`, `device`, `stream` and `debug`.
    """
    _check(a, b)
    left, right, shape = a.data_view(), b.data_view(), (a.shape[0], b.shape[0])
    function, extras = with_tensor_scales((a, b), epilogue, inputs, shape)
    out, c = host.output(out, "out", shape, left, out_dtype or (ctm.BFloat16 if out is None else None))
    chunks = a.scale_chunks(), b.scale_chunks()
    target, _ = ctm.placement(left, right, *chunks, c, *extras, **options)
    library.require_target(blockscaled_gemm, target)
    if not c.size or not a.shape[1]:
        store_empty_products(c, function, 1, extras, options)
        return out

    left, right = (host.loadable(view, options, rows_only=True) for view in (left, right))
    operands = [left, host.transposed(right), *(_aligned(view, options) for view in chunks)]
    config = config or choose_blockscaled_gemm(target, *shape)
    with host.written_safely(c, options, in_place=extras, apart=operands, tma=True) as written:
        fusion = fusion_of(function, extras, written)
        persistent_blockscaled_gemm.launch(
            *operands, written, *extras, forms=(a.form, b.form), fusion=fusion, config=config, **options
        )
    return out
