"""The calls that convert to and from block-scaled matrices."""

from __future__ import annotations

import numbers
from typing import Literal, Unpack, cast, overload

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library
from cute_py.host import BlockScaled, Int4Weights

from ..weight_only.convert import dequantize_int4, quantize_int4
from .convert_blockwise import SMALLEST_NORMAL, dequantize_blockwise, is_ragged, quantize_blockwise
from .convert_chunked import (
    dequantize_blocks,
    quantize_blocks,
    raise_tensor_scale,
    scales_from_chunks,
    scales_to_chunks,
)

_LARGEST_F32 = (2 - 2.0**-23) * 2.0**127


@ctm.kernel(block=1)
def set_number(cell: cute.TensorMut, value: ctm.Float32) -> None:
    cell[0] = value


def _batched(view: ctm.ArrayView, rank: int = 3) -> ctm.ArrayView:
    """The kernels take batches, so a matrix is a batch of one."""
    return view if len(view.shape) == rank else view.with_layout((1, *view.shape), (0, *view.strides))


def _batched_scales(x: BlockScaled) -> ctm.ArrayView:
    return _batched(x.scale_view(), 5 if x.form.is_chunked else 3)


def _tensor_scales(x: BlockScaled) -> ctm.ArrayView | None:
    """One for each matrix."""
    view = x.tensor_scale_view()
    return view and view.broadcast_to(x.shape[:-2] or (1,))


def _as_array(
    tensor_scale: ctm.Array | float | None, like: ctm.ArrayView, options: ctm.LaunchOptions
) -> ctm.Array | None:
    if not isinstance(tensor_scale, numbers.Real):
        return cast("ctm.Array | None", tensor_scale)
    if not SMALLEST_NORMAL <= float(tensor_scale) <= _LARGEST_F32:
        raise ctm.LaunchError(f"`tensor_scale` must be positive and finite, as a normal f32, not {tensor_scale}")
    cell = ctm.empty((1,), ctm.Float32, like=like)
    set_number.launch(cell, tensor_scale, grid=1, **options)
    return cell


def _with_new_scales(
    data: ctm.Array, name: str, tensor_scale: ctm.Array | float | None, options: ctm.LaunchOptions
) -> BlockScaled:
    form = host.block_format(name)
    view = host.byte_view(data, "data", form.stored)
    if len(view.shape) not in (2, 3):
        raise ctm.LaunchError(f"`data` must be a matrix or a batch of them, but has the shape {view.shape}")
    shape = (*view.shape[:-1], view.shape[-1] * 8 // form.bits)
    flat = (host.scale_bytes(shape, form) * 8 // form.scaling.dtype.bits,)
    scales = ctm.empty(host.scale_shape(shape, form) if form.block_rows > 1 else flat, form.scaling.dtype, like=view)
    return BlockScaled(data, scales, name, _as_array(tensor_scale, view, options))


@overload
def quantize(  # type: ignore[overload-overlap]
    x: ctm.Array,
    format: Literal["int4"],
    *,
    group_size: int | None = ...,
    zero_points: bool = ...,
    **options: Unpack[ctm.LaunchOptions],
) -> Int4Weights: ...
@overload
def quantize(
    x: ctm.Array, format: str, *, tensor_scale: ctm.Array | float | None = ..., **options: Unpack[ctm.LaunchOptions]
) -> BlockScaled: ...
@library.function()
def quantize(
    x: ctm.Array,
    format: str,
    *,
    tensor_scale: ctm.Array | float | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    **options: Unpack[ctm.LaunchOptions],
) -> BlockScaled | Int4Weights:
    """A (rows, K) matrix or a batch of them, in "int4" or one of the formats of `cute_py.host.BLOCK_FORMATS`.

    A block's scale is its largest magnitude over the element type's: as an f32 in "fp8_1x128" and "fp8_128x128",
    rounded up to a power of two in the MX formats, and to the nearest e4m3 in "nvfp4". A block with an infinity or a
    NaN gets a NaN scale. NVFP4's `tensor_scale` defaults to the one that makes a matrix's largest scale 448.
    "int4" takes `zero_points`, and a `group_size` of 128 by default or of -1 for whole rows. `options` are those of a
    launch.
    """
    source = ctm.as_array_view(x, "x")
    if len(source.shape) not in (2, 3) or not source.dtype.is_float:
        raise ctm.LaunchError(
            f"quantize takes a matrix of floats or a batch of them, but `x` is {source.shape} of {source.dtype}"
        )
    if format == Int4Weights.format:
        if tensor_scale is not None:
            raise ctm.LaunchError("int4 weights have no `tensor_scale`")
        return quantize_int4(source, 128 if group_size is None else group_size, bool(zero_points), options)
    if not isinstance(format, str) or format not in host.BLOCK_FORMATS:
        raise ctm.LaunchError(f"the formats are {', '.join(host.BLOCK_FORMATS)} and int4, not {format!r}")
    form = host.block_format(format)
    if group_size is not None or zero_points:
        raise ctm.LaunchError(f'`group_size` and `zero_points` are for "int4", and the blocks of {format} are fixed')
    host.scale_shape(source.shape, form)
    if tensor_scale is None and form.scaling.dtype is ctm.Float8E4M3:
        tensor_scale = ctm.empty(source.shape[:-2] or (1,), ctm.Float32, like=source)
        cells = ctm.as_array_view(tensor_scale)
        host.fill(cells, SMALLEST_NORMAL, options)
        raise_tensor_scale.launch(_batched(source), cells._replace(dtype=ctm.Int32), form, **options)
    data = ctm.empty((*source.shape[:-1], source.shape[-1] * form.bits // 8), form.stored, like=source)
    result = _with_new_scales(data, format, tensor_scale, options)
    views = _batched(source), _batched(result.data_view()), _batched_scales(result), _tensor_scales(result)
    if form.is_chunked:
        quantize_blocks.launch(*views, form, **options)
    else:
        quantize_blockwise.launch(*views, form, is_ragged(source.shape[-1]), **options)
    return result


@library.function()
def dequantize(
    x: BlockScaled | Int4Weights,
    dtype: ctm.DTypeLike = ctm.Float32,
    *,
    out: ctm.ArrayT | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """The values that `x` stands for, in the type of `out` or else in `dtype`."""
    if isinstance(x, Int4Weights):
        return dequantize_int4(x, dtype, out, options)
    if not isinstance(x, BlockScaled):
        raise ctm.LaunchError(f"dequantize takes a BlockScaled or Int4Weights, not {type(x).__name__}")
    read = _batched(x.data_view()), _batched_scales(x), _tensor_scales(x)
    out = ctm.empty(x.shape, dtype, like=read[0]) if out is None else out
    result = ctm.as_array_view(out, "out")
    if result.shape != x.shape or any(view and result.may_overlap(view) for view in read):
        raise ctm.LaunchError(f"`out` must have the shape {x.shape} and memory of its own, but is {result.shape}")
    if x.form.is_chunked:
        dequantize_blocks.launch(*read, _batched(result), x.form, **options)
    else:
        dequantize_blockwise.launch(*read, _batched(result), x.form, is_ragged(x.shape[-1]), **options)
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
    """A block-scaled matrix from its data and a plain matrix with a scale for each block, as checkpoints hold them.

    The scales are copied to the order that kernels read fastest. Blockwise fp8 also takes them in 16 bits.
    """
    result = _with_new_scales(data, format, tensor_scale, options)
    form, shape = result.form, host.scale_shape(result.shape, result.form)
    plain = ctm.as_array_view(scales, "scales")
    if form.is_chunked or plain.dtype not in (ctm.Float16, ctm.BFloat16):
        plain = host.byte_view(scales, "scales", form.scaling.dtype)
    if plain.shape != shape:
        raise ctm.LaunchError(f"`scales` must have the shape {shape}, not {plain.shape}")
    if form.is_chunked:
        scales_to_chunks.launch(_batched(plain), _batched_scales(result), **options)
    else:
        host.copy_into(result.scale_view(), plain, options)
    return result


@library.function()
def row_scales(x: BlockScaled, **options: Unpack[ctm.LaunchOptions]) -> ctm.Array:
    """The scales of `x` as a plain matrix, with one for each block."""
    if not isinstance(x, BlockScaled):
        raise ctm.LaunchError(f"row_scales takes a BlockScaled, not {type(x).__name__}")
    plain: ctm.Array = ctm.empty(host.scale_shape(x.shape, x.form), x.form.scaling.dtype, like=x.data_view())
    if x.form.is_chunked:
        scales_from_chunks.launch(_batched_scales(x), _batched(ctm.as_array_view(plain)), **options)
    else:
        host.copy_into(ctm.as_array_view(plain), x.scale_view(), options)
    return plain
