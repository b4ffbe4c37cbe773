"""`blockscaled_gemm`: checks the operands, brings them into a form that TMA takes, and launches the target's kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import ctm_py as ctm

from ..matmul.call import broadcast_input, fusion_of
from ..matmul.config import GemmConfig
from ..pointwise.call import copy_into, elementwise, identity
from ..pointwise.staging import TMA_BYTES, has_tma_rows, loadable, padded_matrices, transposed, with_tidy_strides
from .kernel import persistent_blockscaled_gemm
from .tensor import BlockScaled


def choose_blockscaled_gemm(target: ctm.Target, rows: int, columns: int) -> GemmConfig:
    if target.supports("tcgen05"):
        return GemmConfig((128, 256 if columns > 128 else 128, 128), (2 if rows > 128 else 1, 1))
    if target.supports("mma.sync.block_scale"):  # scales come in chunks of 128 rows, and wider tiles leave one stage
        return GemmConfig((128, 128, 128), (1, 1))
    raise ctm.KernelError(f"there is no blockscaled_gemm for {target}", remedy="Build it for sm_100a or sm_120a.")


def _check(a: Any, b: Any) -> None:
    if not isinstance(a, BlockScaled) or not isinstance(b, BlockScaled):
        kinds = f"{type(a).__name__} and {type(b).__name__}"
        raise ctm.LaunchError(f"blockscaled_gemm takes two BlockScaled matrices, such as `quantize` makes, not {kinds}")
    if (a.form.scaling, a.form.per_byte) != (b.form.scaling, b.form.per_byte):
        raise ctm.LaunchError(f"blockscaled_gemm cannot multiply {a.format} by {b.format}")
    if a.shape[1] != b.shape[1]:
        raise ctm.LaunchError(
            f"blockscaled_gemm multiplies (M, K) by (N, K), but `a` is {a.shape} and `b` is {b.shape}"
        )


def _aligned_chunks(x: BlockScaled, options: dict[str, Any]) -> ctm.ArrayView:
    chunks = x.scale_chunks()
    if chunks.address % TMA_BYTES == 0:
        return chunks
    moved = ctm.as_array_view(ctm.empty(chunks.shape, ctm.Uint8, like=chunks))._replace(dtype=chunks.dtype)
    copy_into(moved, chunks, options)
    return moved


def scaled_first(epilogue: Callable[..., Any] | None, factors: int) -> Callable[..., Any] | None:
    """The epilogue, after a product with the first `factors` inputs."""
    if not factors:
        return epilogue
    then = epilogue or identity
    return lambda total, *rest: then(total * functools.reduce(operator.mul, rest[:factors]), *rest[factors:])


def blockscaled_gemm(
    a: BlockScaled,
    b: BlockScaled,
    epilogue: Callable[..., Any] | None = None,
    *inputs: Any,
    out: Any = None,
    out_dtype: Any = None,
    config: GemmConfig | None = None,
    **options: Any,
) -> Any:
    """`epilogue(a @ b.T, *inputs)` for a of (M, K) and b of (N, K), with sums in f32 and the inputs broadcast.

    The result has the type of `out`, else `out_dtype`, else bf16. The K of `config.tile` counts bytes. `options` are
    those of a launch: `arch`, `backend`, `device`, `stream` and `debug`.
    """
    _check(a, b)
    if not callable(epilogue) and (epilogue is not None or inputs):
        raise ctm.LaunchError("`epilogue` must be a function of the sum, and then of the inputs if any")
    left, right, shape = a.data_view(), b.data_view(), (a.shape[0], b.shape[0])
    out = ctm.empty(shape, out_dtype or ctm.BFloat16, like=left) if out is None else out
    c = with_tidy_strides(ctm.as_array_view(out, "out"))
    if c.shape != shape or (out_dtype is not None and ctm.as_dtype(out_dtype) is not c.dtype):
        raise ctm.LaunchError(f"`out` is {c.shape} of {c.dtype}, but the result is {shape} of {out_dtype or c.dtype}")
    factors = [view.with_layout(shape, (0, 0)) for x in (a, b) if (view := x.tensor_scale_view()) is not None]
    extras = [*factors, *(broadcast_input(index, tensor, shape) for index, tensor in enumerate(inputs))]
    function = scaled_first(epilogue, len(factors))
    target, _ = ctm.placement(left, right, a.scale_chunks(), b.scale_chunks(), c, *extras, **options)
    chosen = choose_blockscaled_gemm(target, *shape)
    if not c.size or not a.shape[1]:
        of_sum = function or identity
        elementwise(lambda _, *rest: of_sum(ctm.Float32(0), *rest), c, *extras, out=c, **options)
        return out

    left, right = (loadable(view, options, rows_only=True) for view in (left, right))
    operands = [left, transposed(right), _aligned_chunks(a, options), _aligned_chunks(b, options)]
    read = [*operands, *(view for view in extras if view[:4] != c[:4])]
    direct = has_tma_rows(c) and shape[1] * c.itemsize % TMA_BYTES == 0 and not any(map(c.may_overlap, read))
    written = c if direct else padded_matrices(shape, c.dtype, like=c)
    fusion = fusion_of(function, extras, written)
    persistent_blockscaled_gemm.launch(
        *operands, written, *extras, forms=(a.form, b.form), fusion=fusion, config=config or chosen, **options
    )
    if not direct:
        copy_into(c, written.with_layout(shape, written.strides), options)
    return out
