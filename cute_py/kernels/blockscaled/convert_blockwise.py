"""Conversions to and from blockwise fp8. A CTA takes 128 columns of some rows, and a few lanes take one row."""

from __future__ import annotations

import functools
import math
from typing import TypeVar

import ctm_py as ctm
import cute_py as cute
from cute_py.host import BlockFormat

TensorT = TypeVar("TensorT", bound=cute.Tensor)

QUANTIZED_RUN, DEQUANTIZED_RUN = 16, 8  # the values of one 16-byte store
RUNS, FEWEST_ROWS = 4, 64  # of a thread, and of a CTA
SMALLEST_NORMAL = 2.0**-126


def is_ragged(depth: int) -> bool:
    """Whether a row may end inside a thread's run."""
    return bool(depth % QUANTIZED_RUN)


def scale_for(peak: ctm.Scalar, largest: float) -> ctm.Scalar:
    """Never 0, so that a block of zeros can be divided by it."""
    return ctm.where(peak < math.inf, max(peak / largest, SMALLEST_NORMAL), math.nan)


def divided(values: cute.Fragment, scale: ctm.Scalar) -> cute.Fragment:
    """`values / scale`, by one reciprocal and a step of Newton's that restores the quotients' last bits."""
    reciprocal = 1 / scale
    rough = values * reciprocal
    return ctm.math.fma(ctm.math.fma(rough, scale, -values), -reciprocal, rough)


class _Share:
    """This thread's part of a batch of matrices: a run of one block of K in each of its `rows`. It sets the grid.

    Unless `ragged`, a row is whole runs.
    """

    def __init__(self, matrices: cute.Tensor, form: BlockFormat, length: int, ragged: bool) -> None:
        batches, self.height, depth = matrices.shape
        cta_rows, self.length, self.lanes = max(form.block_rows, FEWEST_ROWS), length, form.scaling.block // length
        ctm.require(ragged or depth % self.length == 0, f"K must be a multiple of {self.length}, unless `ragged`")
        across, down = cute.ceil_div(depth, form.scaling.block), cute.ceil_div(self.height, cta_rows)
        ctm.launch_with(block=cta_rows // RUNS * self.lanes, grid=ctm.Int64(across) * down * batches)
        rest, self.block = divmod(ctm.block.index(), max(ctm.on_host(across), 1))
        self.batch, band = divmod(rest, max(ctm.on_host(down), 1))
        first, self.lane = divmod(ctm.thread.index(), self.lanes)
        self.rows = [band * cta_rows + step + first for step in ctm.static_range(0, cta_rows, cta_rows // RUNS)]
        self.ragged, self.place, self.runs = ragged, self.block * self.lanes + self.lane, depth // self.length

    def _run_at(self, matrices: TensorT, row: ctm.Index, place: ctm.Index) -> TensorT:
        return matrices[self.batch, :, :].local_tile((1, self.length), (row, place))

    def load(self, matrices: cute.Tensor) -> list[cute.Fragment]:
        """A run past the edge repeats one of its block, so that no branch stands between the loads."""
        if self.ragged:
            runs = [self._run_at(matrices, row, self.place) for row in self.rows]
            return [run.load(run.in_bounds()) for run in runs]
        place = min(self.place, self.runs - 1)
        return [self._run_at(matrices, min(row, self.height - 1), place).load() for row in self.rows]

    def store(self, matrices: cute.TensorMut, row: ctm.Index, values: cute.Fragment) -> None:
        run = self._run_at(matrices, row, self.place)
        if self.ragged:
            run.store(values, run.in_bounds())
        elif (row < self.height) & (self.place < self.runs):
            run.store(values)


@ctm.kernel
def quantize_blockwise(
    x: cute.Tensor,
    data: cute.TensorMut,
    scales: cute.TensorMut,
    tensor_scale: cute.Tensor | None,
    form: ctm.Const[BlockFormat],
    ragged: ctm.Const[bool] = False,
) -> None:
    share = _Share(x, form, QUANTIZED_RUN, ragged)
    cute.follow_previous_kernel()
    runs = [run.to(ctm.Float32) for run in share.load(x)]
    if tensor_scale is not None:
        runs = [divided(run, tensor_scale[share.batch]) for run in runs]
    larger = ctm.math.maximum  # it keeps a NaN
    peaks = [abs(run).reduce(larger) for run in runs]
    if form.block_rows > 1:
        own = [scale_for(cute.block_reduce(functools.reduce(larger, peaks), larger), form.largest)] * len(runs)
    else:
        own = [scale_for(cute.warp_reduce(peak, larger, share.lanes), form.largest) for peak in peaks]
    for row, run, scale in zip(share.rows, runs, own, strict=True):
        share.store(data, row, divided(run, scale))
        if share.lane == 0 and row % form.block_rows == 0 and row < share.height:
            scales[share.batch, row // form.block_rows, share.block] = scale


@ctm.kernel
def dequantize_blockwise(
    data: cute.Tensor,
    scales: cute.Tensor,
    tensor_scale: cute.Tensor | None,
    out: cute.TensorMut,
    form: ctm.Const[BlockFormat],
    ragged: ctm.Const[bool] = False,
) -> None:
    share = _Share(data, form, DEQUANTIZED_RUN, ragged)
    cute.follow_previous_kernel()
    own = [scales[share.batch, min(row, share.height - 1) // form.block_rows, share.block] for row in share.rows]
    common = None if tensor_scale is None else tensor_scale[share.batch]
    for row, run, scale in zip(share.rows, share.load(data), own, strict=True):
        values = run.to(ctm.Float32) * scale
        share.store(out, row, values if common is None else values * common)
