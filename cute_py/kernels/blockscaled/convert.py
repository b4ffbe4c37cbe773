"""Conversions to and from block-scaled matrices. One thread takes one block."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from typing import TypeVar, Unpack, cast

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library
from cute_py.host import BlockFormat, BlockScaled

TensorT = TypeVar("TensorT", bound=cute.Tensor)

THREADS = 128
LARGEST_E4M3 = 448.0
SMALLEST_NORMAL = 2.0**-126


def _own_block(rows: ctm.Index, count: ctm.Index) -> tuple[ctm.Condition, ctm.Index, ctm.Index]:
    """Launches a thread for each of so many blocks. Returns whether this one has any, its row and its place in it."""
    total = ctm.Int64(rows) * count
    ctm.launch_with(block=THREADS, grid=cute.ceil_div(total, THREADS))
    index = ctm.thread.index_1d()
    row, place = divmod(index, max(count, 1))
    return index < total, row.to(rows.dtype), place.to(count.dtype)  # type: ignore[union-attr]


def _run(matrix: TensorT, row: ctm.Index, place: ctm.Index, length: int) -> TensorT:
    return matrix.local_tile((1, length), (row, place))


def _magnitude_bits(values: cute.Fragment) -> ctm.Scalar:
    """Of the largest. As integers, NaN is above infinity and that above all numbers."""
    return functools.reduce(max, [value.bitcast(ctm.Int32) & 0x7FFF_FFFF for value in values])


def _packed(values: cute.Fragment, form: BlockFormat) -> cute.Fragment | Sequence[ctm.Scalar]:
    if form.per_byte == 1:
        return values
    codes = [value.bitcast(ctm.Uint8) for value in values.to(ctm.Float4E2M1Unpacked)]
    return [low | high << 4 for low, high in zip(codes[::2], codes[1::2], strict=True)]


def unpacked(stored: cute.Fragment, form: BlockFormat) -> cute.Fragment:
    """The unscaled values of a run of `data`, in f32."""
    if form.per_byte == 2:
        codes = [ctm.Uint8(byte >> shift & 15) for byte in stored for shift in (0, 4)]
        stored = cute.Fragment([code.bitcast(ctm.Float4E2M1Unpacked) for code in codes])
    return stored.to(ctm.Float32)


@ctm.kernel(block=1)
def set_number(cell: cute.TensorMut, value: ctm.Float32) -> None:
    cell[0] = value


@ctm.kernel
def raise_tensor_scale(x: cute.Tensor, cell: cute.TensorMut, form: ctm.Const[BlockFormat]) -> None:
    """Raises the f32 whose bits `cell` holds, until the scale of every finite block fits an e4m3."""
    has_block, row, place = _own_block(x.shape[0], x.shape[1] // form.scaling.block)
    if has_block:
        largest = _magnitude_bits(_run(x, row, place, form.scaling.block).load().to(ctm.Float32)).bitcast(ctm.Float32)
        needed = (largest / (form.largest * LARGEST_E4M3)).bitcast(ctm.Int32)
        if largest < math.inf and needed > ctm.atomic.load(cell, 0, order="relaxed"):
            ctm.atomic.max(cell, 0, needed)


@ctm.kernel
def quantize_blocks(
    x: cute.Tensor,
    data: cute.TensorMut,
    chunks: cute.TensorMut,
    tensor_scale: cute.Tensor | None,
    form: ctm.Const[BlockFormat],
) -> None:
    scales, block = cute.scale_matrix(chunks), form.scaling.block
    has_scale, row, place = _own_block(chunks.shape[0] * 128, chunks.shape[1] * 4)
    if not has_scale:
        return
    if row >= x.shape[0] or place * block >= x.shape[1]:
        scales[row, place] = ctm.Uint8(0).bitcast(scales.dtype)
        return
    values = _run(x, row, place, block).load().to(ctm.Float32)
    largest, common = _magnitude_bits(values).bitcast(ctm.Float32), 1.0 if tensor_scale is None else tensor_scale[0]
    scale = ctm.where(largest < math.inf, largest / form.largest / common, math.nan).to(scales.dtype)
    step = ctm.Float32(scale) * common
    scales[row, place] = scale
    scaled = values / ctm.where(step == 0, math.inf, step)
    _run(data, row, place, block // form.per_byte).store(_packed(scaled, form))


@ctm.kernel
def dequantize_blocks(
    data: cute.Tensor,
    chunks: cute.Tensor,
    tensor_scale: cute.Tensor | None,
    out: cute.TensorMut,
    form: ctm.Const[BlockFormat],
) -> None:
    block = form.scaling.block
    has_block, row, place = _own_block(out.shape[0], out.shape[1] // block)
    if has_block:
        values = unpacked(_run(data, row, place, block // form.per_byte).load(), form)
        values = values * ctm.Float32(cute.scale_matrix(chunks)[row, place])
        _run(out, row, place, block).store(values if tensor_scale is None else values * tensor_scale[0])


@ctm.kernel
def scales_to_chunks(plain: cute.Tensor, chunks: cute.TensorMut) -> None:
    has_scale, row, place = _own_block(chunks.shape[0] * 128, chunks.shape[1] * 4)
    if has_scale:
        inside = row < plain.shape[0] and place < plain.shape[1]
        cute.scale_matrix(chunks)[row, place] = plain[row, place] if inside else ctm.Uint8(0).bitcast(plain.dtype)


@ctm.kernel
def scales_from_chunks(chunks: cute.Tensor, plain: cute.TensorMut) -> None:
    has_scale, row, place = _own_block(*plain.shape)
    if has_scale:
        plain[row, place] = cute.scale_matrix(chunks)[row, place]


def _as_array(
    tensor_scale: ctm.Array | float | None, like: ctm.ArrayView, options: ctm.LaunchOptions
) -> ctm.Array | None:
    if not isinstance(tensor_scale, numbers.Real):
        return cast("ctm.Array | None", tensor_scale)
    if not 0 < float(tensor_scale) < math.inf:
        raise ctm.LaunchError(f"`tensor_scale` must be positive and finite, not {tensor_scale}")
    cell = ctm.empty((1,), ctm.Float32, like=like)
    set_number.launch(cell, tensor_scale, grid=1, **options)
    return cell


def _with_new_scales(
    data: ctm.Array, name: str, tensor_scale: ctm.Array | float | None, options: ctm.LaunchOptions
) -> BlockScaled:
    form = host.block_format(name)
    view = host.byte_view(data, "data", form.stored)
    if len(view.shape) != 2:
        raise ctm.LaunchError(f"`data` must be a matrix, but has the shape {view.shape}")
    count = host.scale_bytes((view.shape[0], view.shape[1] * form.per_byte), form)
    scales = ctm.empty((count,), form.scaling.dtype, like=view)
    return BlockScaled(data, scales, name, _as_array(tensor_scale, view, options))


@library.function()
def quantize(
    x: ctm.Array, format: str, *, tensor_scale: ctm.Array | float | None = None, **options: Unpack[ctm.LaunchOptions]
) -> BlockScaled:
    """A (rows, K) matrix in "mxfp8", "mxfp8_e5m2", "mxfp4" or "nvfp4", with blocks along K.

    A block's scale is its largest magnitude over the element type's: rounded up to a power of two in the MX formats,
    and to the nearest e4m3 in NVFP4. A block with an infinity or a NaN gets a NaN scale. NVFP4's `tensor_scale`
    defaults to the one that makes the largest block's scale 448. `options` are those of a launch.
    """
    form, source = host.block_format(format), ctm.as_array_view(x, "x")
    if len(source.shape) != 2 or not source.dtype.is_float:
        raise ctm.LaunchError(f"quantize takes a matrix of floats, but `x` is {source.shape} of {source.dtype}")
    rows, depth = source.shape
    host.scale_bytes((rows, depth), form)
    if tensor_scale is None and form.scaling.dtype is ctm.Float8E4M3:
        tensor_scale = _as_array(SMALLEST_NORMAL, source, options)
        raise_tensor_scale.launch(source, ctm.as_array_view(tensor_scale)._replace(dtype=ctm.Int32), form, **options)
    data = ctm.empty((rows, depth // form.per_byte), form.stored, like=source)
    result = _with_new_scales(data, format, tensor_scale, options)
    quantize_blocks.launch(source, data, result.scale_chunks(), result.tensor_scale_view(), form, **options)
    return result


@library.function()
def dequantize(
    x: BlockScaled,
    dtype: ctm.DTypeLike = ctm.Float32,
    *,
    out: ctm.ArrayT | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """The matrix that `x` stands for, in the type of `out` or else in `dtype`."""
    if not isinstance(x, BlockScaled):
        raise ctm.LaunchError(f"dequantize takes a BlockScaled, not {type(x).__name__}")
    data, chunks = x.data_view(), x.scale_chunks()
    out = ctm.empty(x.shape, dtype, like=data) if out is None else out
    result = ctm.as_array_view(out, "out")
    if result.shape != x.shape or result.may_overlap(data) or result.may_overlap(chunks):
        raise ctm.LaunchError(f"`out` must have the shape {x.shape} and memory of its own, but is {result.shape}")
    dequantize_blocks.launch(data, chunks, x.tensor_scale_view(), result, x.form, **options)
    return out


@library.function()
def from_row_scales(
    data: ctm.Array,
    scales: ctm.Array,
    format: str,
    *,
    tensor_scale: ctm.Array | float | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> BlockScaled:
    """A block-scaled matrix from its data and a plain (rows, K / block) matrix of scales, as checkpoints hold them."""
    result = _with_new_scales(data, format, tensor_scale, options)
    (rows, depth), (dtype, block) = result.shape, result.form.scaling
    plain = host.byte_view(scales, "scales", dtype)
    if plain.shape != (rows, depth // block):
        raise ctm.LaunchError(f"`scales` must have the shape {(rows, depth // block)}, not {plain.shape}")
    scales_to_chunks.launch(plain, result.scale_chunks(), **options)
    return result


@library.function()
def row_scales(x: BlockScaled, **options: Unpack[ctm.LaunchOptions]) -> ctm.Array:
    """The scales of `x` as a plain (rows, K / block) matrix."""
    (rows, depth), (dtype, block) = x.shape, x.form.scaling
    plain: ctm.Array = ctm.empty((rows, depth // block), dtype, like=x.data_view())
    scales_from_chunks.launch(x.scale_chunks(), plain, **options)
    return plain
