"""`transpose`: a copy that swaps the last two axes, through shared memory so that both sides move whole lines."""

from __future__ import annotations

import math
from typing import Any

import ctm_py as ctm
import cute_py as cute

from ..rows.launch import VECTOR_BYTES, output, require_one_device, with_fewest_axes, written_safely
from .call import copy_into

THREADS = 256
TILE_ROWS, TILE_BYTES = 64, 256
_FEWEST_LINES = 8  # a thinner matrix would leave most of each tile empty


@ctm.kernel(block=THREADS)
def transpose_kernel(x: cute.Tensor, out: cute.TensorMut) -> None:
    *batches, m, n = x.shape
    same = out.rank == x.rank and all(a == b for a, b in zip(out.shape, (*batches, n, m), strict=True))
    ctm.require(same, "`out` must have the shape of `x` with its last two axes swapped")
    itemsize = max(x.dtype.bits // 8, 1)
    tile, width = (TILE_ROWS, TILE_BYTES // itemsize), VECTOR_BYTES // itemsize
    # Neighbouring blocks write neighbouring memory, which counts for more than reading it.
    counts = (cute.ceil_div(m, tile[0]), cute.ceil_div(n, tile[1]), *batches[::-1])
    ctm.launch_with(grid=math.prod(counts))
    row, column, *batch = cute.idx2crd(ctm.block.index(), counts)
    source, destination = x[(*batch[::-1], None, None)], out[(*batch[::-1], None, None)].T

    # Neighbouring threads gather vectors from rows `width` apart, which the padding puts in different banks.
    padded = cute.Layout(((width, tile[0] // width), tile[1]), ((tile[1], width * tile[1] + width), 1))
    staged = cute.shared_tensor(x.dtype, padded)

    cute.follow_previous_kernel()
    cute.cooperative_copy(source.local_tile(tile, (row, column)), staged)
    ctm.block.sync()
    cute.cooperative_copy(staged, destination.local_tile(tile, (row, column)))


def _swapped(view: ctm.ArrayView) -> ctm.ArrayView:
    rank = len(view.shape)
    return view.permute(*range(rank - 2), rank - 1, rank - 2)


@ctm.replayed
def transpose(x: Any, *, out: Any = None, **options: Any) -> Any:
    """A row-major copy of `x` with its last two axes swapped. `options` are those of a launch."""
    source = ctm.as_array_view(x, "x")
    if len(source.shape) < 2:
        raise ctm.LaunchError(f"`x` must have at least two axes, but its shape is {source.shape}")
    out, result = output(out, "out", _swapped(source).shape, source.dtype, source)
    require_one_device(x=source, out=result)
    with written_safely(result, options, apart=[source]) as written:
        steps = [abs(view.strides[-1]) < abs(view.strides[-2]) for view in (source, written)]
        if steps[0] != steps[1] or min(source.shape[-2:]) < _FEWEST_LINES:
            copy_into(written, _swapped(source), options)
        else:
            pair = (source, written) if steps[0] else (_swapped(source), _swapped(written))
            transpose_kernel.launch(*with_fewest_axes(*pair, whole=2), **options)
    return out
