"""`gemv`: a block-scaled matrix times a vector. It reads each byte of the matrix once, and needs no tensor cores."""

from __future__ import annotations

import functools
import operator
from typing import Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library
from cute_py.host import BlockFormat, BlockScaled

from ..pointwise.call import ScalarFunction, identity
from .call import with_tensor_scales

WARPS, LANES_ALONG_K, LANES_DOWN = 8, 8, 4  # eight lanes read one cache line of a row
ROWS_EACH, ROW_STEP = 4, 32  # the rows whose scales are neighbours in a chunk
CHUNK_ROWS, CTAS_PER_CHUNK = ROWS_EACH * ROW_STEP, ROW_STEP // LANES_DOWN


def _dot(a: cute.Fragment, b: cute.Fragment) -> ctm.Scalar:
    """Two products to an instruction. In f16, sums of up to eight products of fp4 values are exact."""
    pair, longest = (ctm.Float16x2, 16) if a.dtype is ctm.Float16 else (ctm.Float32x2, len(a))
    parts: list[ctm.Scalar] = []
    for first in ctm.static_range(0, len(a), longest):
        total = pair(a[first], a[first + 1]) * pair(b[first], b[first + 1])  # type: ignore[arg-type, operator]
        for at in ctm.static_range(first + 2, first + longest, 2):
            total = ctm.math.fma(pair(a[at], a[at + 1]), pair(b[at], b[at + 1]), total)
        parts += map(ctm.Float32, total)
    return functools.reduce(operator.add, parts)


def _read_run(row: cute.Tensor, form: BlockFormat | None, length: int, run: ctm.Index) -> cute.Fragment:
    """`length` values of a row, before any scales."""
    if form is None:
        return row.local_tile(length, run).load()
    return row.local_tile(length // form.per_byte, run).load().recast(form.element)


@ctm.kernel(block=WARPS * ctm.warp.SIZE)
def blockscaled_gemv(
    a: cute.Tensor,
    a_scales: cute.Tensor,
    x: cute.Tensor,
    x_scales: cute.Tensor | None,
    y: cute.TensorMut,
    *inputs: cute.Tensor,
    forms: ctm.Const[tuple[BlockFormat, BlockFormat | None]],
    length: ctm.Const[int],
    function: ctm.Const[ScalarFunction] = identity,
) -> None:
    """y = function(a @ x, *inputs). A thread takes runs of `length` from four rows, and a CTA's warps divide K."""
    (rows, row_bytes), (form, x_form) = a.shape, forms
    block, depth = form.scaling.block, row_bytes * form.per_byte
    fits = x.shape[0] * (x_form.per_byte if x_form else 1) == depth and depth % length == length % block == 0
    ctm.require(fits and all(t.shape[0] == rows for t in (y, *inputs)), "the shapes do not fit y = a @ x")
    ctm.launch_with(grid=cute.ceil_div(rows, CHUNK_ROWS) * CTAS_PER_CHUNK)
    factor = ctm.Float16 if x_form and x_form.per_byte == form.per_byte == 2 else ctm.Float32
    count = length // block

    chunk, part = divmod(ctm.block.index(), CTAS_PER_CHUNK)
    down, along = divmod(ctm.warp.lane(), LANES_ALONG_K)
    first_row, warp = part * LANES_DOWN + down, ctm.thread.index() // ctm.warp.SIZE
    own_rows = [a[min(chunk * CHUNK_ROWS + first_row + ROW_STEP * i, rows - 1), :] for i in ctm.static_range(ROWS_EACH)]
    cute.follow_previous_kernel()

    acc = cute.full(ROWS_EACH, 0, ctm.Float32)
    for run in ctm.runtime_range(warp * LANES_ALONG_K + along, depth // length, WARPS * LANES_ALONG_K, unroll=1):
        tile = cute.scale_matrix(a_scales).local_tile((CHUNK_ROWS, count), (chunk, run))
        scales = tile.local_partition((ROW_STEP, 1), first_row).load().to(ctm.Float32).reshape((ROWS_EACH, count))
        vector = _read_run(x, x_form, length, run).to(factor).reshape((block, count))
        values = [_read_run(row, form, length, run).to(factor).reshape((block, count)) for row in own_rows]
        for i in ctm.static_range(count):
            terms = cute.Fragment([_dot(row[None, i], vector[None, i]) for row in values]) * scales[None, i]
            if x_scales is not None:
                terms *= ctm.Float32(cute.scale_matrix(x_scales)[0, run * count + i])
            acc += terms

    acc = cute.warp_reduce(acc, width=LANES_ALONG_K)
    by_warp = cute.shared_tensor(ctm.Float32, (ROWS_EACH, LANES_DOWN, WARPS))
    if along == 0:
        by_warp[:, down, warp] = acc
    ctm.block.sync()
    if warp == 0 and along < ROWS_EACH:
        row = chunk * CHUNK_ROWS + first_row + ROW_STEP * along
        if row < rows:
            y[row] = function(by_warp[along, down, :].load().reduce(operator.add), *(tensor[row] for tensor in inputs))


def _vector_views(a: BlockScaled, x: ctm.Array | BlockScaled) -> tuple[ctm.ArrayView, ctm.ArrayView | None]:
    """The values of `x`, and its scales if it has any."""
    if not isinstance(a, BlockScaled):
        raise ctm.LaunchError(f"gemv takes a BlockScaled matrix, such as `quantize` makes, not {type(a).__name__}")
    if len(a.shape) != 2 or not a.form.is_chunked or a.form.bits == 6:
        raise ctm.LaunchError(
            f"gemv takes one matrix in mxfp8, mxfp4 or nvfp4, not {a.shape} in {a.format}. Call blockscaled_gemm."
        )
    depth = a.shape[1]
    if isinstance(x, BlockScaled):
        if x.shape != (1, depth) or x.form.scaling != a.form.scaling or x.form.bits == 6:
            raise ctm.LaunchError(
                f"`x` must be {(1, depth)} with scales like those of {a.format}, and not fp6, "
                f"but is {x.shape} in {x.format}"
            )
        return x.data_view().at(0), x.scale_chunks()
    view = ctm.as_array_view(x, "x")
    if view.shape != (depth,) or not view.dtype.is_float:
        raise ctm.LaunchError(f"`x` must be {(depth,)} floats, but is {view.shape} of {view.dtype}")
    return view, None


@library.function()
def gemv(
    a: BlockScaled,
    x: ctm.Array | BlockScaled,
    epilogue: ScalarFunction | None = None,
    *inputs: ctm.Array,
    out: ctm.ArrayT | None = None,
    out_dtype: ctm.DTypeLike | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """`epilogue(a @ x, *inputs)` for a of (N, K), accumulated in f32. `x` is K floats, or a BlockScaled of (1, K).

    The result has the type of `out`, else `out_dtype`, else that of a plain `x` of 16 bits or more, else bf16.
    `options` are those of a launch: `arch`, `backend`, `device`, `stream` and `debug`.
    """
    vector, vector_scales = _vector_views(a, x)
    shape, operands = a.shape[:1], (a.data_view(), a.scale_chunks(), vector, vector_scales)
    function, extras = with_tensor_scales((a, x), epilogue, inputs, shape)
    default = vector.dtype if vector.itemsize > 1 else ctm.BFloat16
    out, y = host.output(out, "out", shape, operands[0], out_dtype or (default if out is None else None))
    forms = a.form, x.form if isinstance(x, BlockScaled) else None
    block, widest = a.form.scaling.block, cute.vector_size(a.form.element)
    length = block if a.shape[1] % widest else max(block, widest)
    with host.written_safely(y, options, in_place=extras, apart=operands) as written:
        blockscaled_gemv.launch(
            *operands, written, *extras, forms=forms, length=length, function=function or identity, **options
        )
    return out
