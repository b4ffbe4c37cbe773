"""f32 operands for the tensor cores, which read only their upper 19 bits (tf32), and only contiguous along K.

For f32's own accuracy each value is split as high + low, both tf32, and the three larger products are added (3xTF32).
They stand side by side along K, the small ones first, so an ordinary GEMM does it:

    [a_low  a_high  a_high] @ [b_high  b_low  b_high]ᵀ
"""

from __future__ import annotations

import math

import ctm_py as ctm
from cute_layout import ceil_div, idx2crd

from ..collective.dependent_launch import follow_previous_kernel
from ..tensor.fragment import apply, where
from ..tensor.tensor import Tensor, TensorMut
from .staging import scratch

_THREADS = 256
_RUN = 8  # along K for each thread, which fills a sector
_UNDER_HALF, _KEPT = 0xFFF, 0xFFFF_E000


def _rounded(x: ctm.Scalar) -> ctm.Scalar:
    """To the nearest tf32 and at a tie the even one, as TMA does. But a finite value stays finite."""
    bits = x.bitcast(ctm.Uint32)
    nearest, truncated = ((word & _KEPT).bitcast(ctm.Float32) for word in (bits + _UNDER_HALF + (bits >> 13 & 1), bits))
    return ctm.where(x != x, math.nan, ctm.where(ctm.math.isfinite(nearest), nearest, truncated))


@ctm.kernel(block=_THREADS)
@ctm.traced
def tf32_kernel(x: Tensor, out: TensorMut, low_plane: ctm.Int32 | None) -> None:
    """`x` is ([batch,] rows, K). A row of `out` has a plane of whole runs along K, or with a `low_plane` three."""
    *batch, rows, k = x.shape
    runs, planes = ceil_div(k, _RUN), 1 if low_plane is None else 3
    ctm.require_tensor(out, shape=(*batch, rows, planes * runs * _RUN))
    along_k = type(x.stride[-1]) is int  # neighbouring threads read neighbouring memory
    counts = (runs, rows, *batch) if along_k else (rows, runs, *batch)
    count = math.prod(map(ctm.Int64, counts))
    ctm.launch_with(grid=ceil_div(count, _THREADS))

    follow_previous_kernel()
    if (index := ctm.thread.index_1d()) < count:
        first, second, *matrix = idx2crd(index, counts)
        run, row = (first, second) if along_k else (second, first)
        source = x.slice((*matrix, row, None)).local_tile((_RUN,), (run,))
        values = source.load() if source.is_full() else source.load(source.in_bounds())
        high = apply(_rounded, values)
        parts = [(planes - 1, high)]
        if low_plane is not None:  # an infinity is in the last plane alone, or it would meet a low part of 0
            finite = ctm.math.isfinite(values)
            low = where(finite, apply(_rounded, values - high), 0)
            parts += [(low_plane, low), (1 - low_plane, where(finite, high, 0))]
        for plane, part in parts:
            out.slice((*matrix, row, None)).local_tile((_RUN,), (plane * runs + run,)).store(part)


def as_tf32(rows: ctm.ArrayView, low_plane: int | None, options: ctm.LaunchOptions) -> ctm.ArrayView:
    """A copy of (..., rows, K): rounded, or split with its low parts in plane 0 or 1."""
    columns = ceil_div(rows.shape[-1], _RUN) * _RUN * (1 if low_plane is None else 3)
    out = scratch((*rows.shape[:-1], columns), ctm.Float32, like=rows)
    tf32_kernel.launch(rows, out, low_plane, **options)
    return out
