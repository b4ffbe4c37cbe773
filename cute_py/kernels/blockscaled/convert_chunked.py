"""Conversions to and from the formats whose scales lie in chunks. One thread takes one block of a batch of matrices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import ctm_py as ctm
import cute_py as cute
from cute_py.host import BlockFormat

TensorT = TypeVar("TensorT", bound=cute.Tensor)

THREADS = 128
LARGEST_E4M3 = 448.0


class _Block:
    """Launches a thread for each of so many blocks. This one's has a `batch`, a `row` and a `place` in that."""

    def __init__(self, batches: ctm.Index, rows: ctm.Index, count: ctm.Index) -> None:
        ctm.launch_with(block=THREADS, grid=cute.ceil_div(ctm.Int64(rows) * count, THREADS) * batches)
        per_matrix = ctm.on_host(ctm.Int32(cute.ceil_div(ctm.Int64(rows) * count, THREADS)))
        self.batch, cta = divmod(ctm.block.index(), max(per_matrix, 1))
        row, place = divmod(ctm.Int64(cta) * THREADS + ctm.thread.index(), max(count, 1))
        self.exists = row < rows
        self.row, self.place = row.to(rows.dtype), place.to(count.dtype)  # type: ignore[union-attr]

    def run(self, matrices: TensorT, length: int) -> TensorT:
        return matrices[self.batch, :, :].local_tile((1, length), (self.row, self.place))

    def scales(self, chunks: cute.Tensor) -> cute.TensorMut:
        return cute.scale_matrix(chunks[self.batch, :, :, :, :])


def _magnitude_bits(values: cute.Fragment) -> ctm.Scalar:
    """Of the largest. As integers, NaN is above infinity and that above all numbers."""
    return functools.reduce(max, [value.bitcast(ctm.Int32) & 0x7FFF_FFFF for value in values])


def _unpacked_type(form: BlockFormat) -> ctm.DType:
    return ctm.Float4E2M1Unpacked if form.bits == 4 else form.element


def _regrouped(codes: Sequence[ctm.Scalar], old: int, new: int) -> Sequence[ctm.Scalar]:
    """A stream of codes of `old` bits, lowest first, as codes of `new` bits."""
    span, regrouped = math.lcm(old, new), []
    for first in ctm.static_range(0, len(codes), span // old):
        word = sum(ctm.Uint32(codes[first + at]) << old * at for at in ctm.static_range(span // old))
        regrouped += [ctm.Uint8(word >> shift & (1 << new) - 1) for shift in ctm.static_range(0, span, new)]
    return regrouped


def _packed(values: cute.Fragment, form: BlockFormat) -> cute.Fragment | Sequence[ctm.Scalar]:
    if form.bits == 8:
        return values
    return _regrouped([value.bitcast(ctm.Uint8) for value in values.to(_unpacked_type(form))], form.bits, 8)


def unpacked(stored: cute.Fragment, form: BlockFormat) -> cute.Fragment:
    """The unscaled values of a run of `data`, in f32."""
    if form.bits < 8:
        stored = cute.Fragment([code.bitcast(_unpacked_type(form)) for code in _regrouped([*stored], 8, form.bits)])
    return stored.to(ctm.Float32)


@ctm.kernel
def raise_tensor_scale(x: cute.Tensor, cells: cute.TensorMut, form: ctm.Const[BlockFormat]) -> None:
    """Raises the f32 whose bits a matrix's cell holds, until the scale of every finite block fits an e4m3."""
    block = _Block(x.shape[0], x.shape[1], x.shape[2] // form.scaling.block)
    if block.exists:
        largest = _magnitude_bits(block.run(x, form.scaling.block).load().to(ctm.Float32)).bitcast(ctm.Float32)
        needed = (largest / (form.largest * LARGEST_E4M3)).bitcast(ctm.Int32)
        if largest < math.inf and needed > ctm.atomic.load(cells, block.batch, order="relaxed"):
            ctm.atomic.max(cells, block.batch, needed)


@ctm.kernel
def quantize_blocks(
    x: cute.Tensor,
    data: cute.TensorMut,
    chunks: cute.TensorMut,
    tensor_scale: cute.Tensor | None,
    form: ctm.Const[BlockFormat],
) -> None:
    block, length = _Block(x.shape[0], chunks.shape[1] * 128, chunks.shape[2] * 4), form.scaling.block
    if not block.exists:
        return
    scales = block.scales(chunks)
    if block.row >= x.shape[1] or block.place * length >= x.shape[2]:
        scales[block.row, block.place] = ctm.Uint8(0).bitcast(scales.dtype)
        return
    values = block.run(x, length).load().to(ctm.Float32)
    largest = _magnitude_bits(values).bitcast(ctm.Float32)
    common = 1.0 if tensor_scale is None else tensor_scale[block.batch]
    scale = ctm.where(largest < math.inf, largest / form.largest / common, math.nan).to(scales.dtype)
    step = ctm.Float32(scale) * common
    scales[block.row, block.place] = scale
    scaled = values / ctm.where(step == 0, math.inf, step)
    block.run(data, length * form.bits // 8).store(_packed(scaled, form))


@ctm.kernel
def dequantize_blocks(
    data: cute.Tensor,
    chunks: cute.Tensor,
    tensor_scale: cute.Tensor | None,
    out: cute.TensorMut,
    form: ctm.Const[BlockFormat],
) -> None:
    length = form.scaling.block
    block = _Block(out.shape[0], out.shape[1], out.shape[2] // length)
    if block.exists:
        values = unpacked(block.run(data, length * form.bits // 8).load(), form)
        values = values * ctm.Float32(block.scales(chunks)[block.row, block.place])
        block.run(out, length).store(values if tensor_scale is None else values * tensor_scale[block.batch])


@ctm.kernel
def scales_to_chunks(plain: cute.Tensor, chunks: cute.TensorMut) -> None:
    block = _Block(chunks.shape[0], chunks.shape[1] * 128, chunks.shape[2] * 4)
    if block.exists:
        inside, zero = block.row < plain.shape[1] and block.place < plain.shape[2], ctm.Uint8(0).bitcast(plain.dtype)
        block.scales(chunks)[block.row, block.place] = plain[block.batch, block.row, block.place] if inside else zero


@ctm.kernel
def scales_from_chunks(chunks: cute.Tensor, plain: cute.TensorMut) -> None:
    block = _Block(*plain.shape)
    if block.exists:
        plain[block.batch, block.row, block.place] = block.scales(chunks)[block.row, block.place]
