"""`transpose`: a copy that swaps the last two axes, through shared memory so that both sides move whole lines."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

THREADS = 256
TILE_ROWS, TILE_VECTORS = 64, 16
_FEWEST_LINES = 8  # a thinner matrix would leave most of each tile empty


@ctm.kernel(block=THREADS)
def transpose_kernel(x: cute.Tensor, out: cute.TensorMut) -> None:
    *batches, m, n = x.shape
    same = out.rank == x.rank and all(a == b for a, b in zip(out.shape, (*batches, n, m), strict=True))
    ctm.require(same, "`out` must have the shape of `x` with its last two axes swapped")
    width = cute.vector_size(x.dtype)
    tile = TILE_ROWS, TILE_VECTORS * width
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


def _gradients(gradient: ctm.Array, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, object]:
    return {"x": transpose(gradient, **library.launch_options(arguments))}


@library.function(
    backward=ctm.Backward(_gradients, saves=lambda arguments: []),
    ops=[library.Op("transpose(Tensor x) -> Tensor", lambda x: x.new_empty(x.mT.shape))],
)
def transpose(x: ctm.ArrayT, *, out: ctm.ArrayT | None = None, **options: Unpack[ctm.LaunchOptions]) -> ctm.ArrayT:
    """A row-major copy of `x` with its last two axes swapped. `options` are those of a launch."""
    source = ctm.as_array_view(x, "x")
    if len(source.shape) < 2:
        raise ctm.LaunchError(f"`x` must have at least two axes, but its shape is {source.shape}")
    out, result = host.output(out, "out", host.transposed(source).shape, source)
    host.require_one_device(x=source, out=result)
    with host.written_safely(result, options, apart=[source]) as written:
        steps = [abs(view.strides[-1]) < abs(view.strides[-2]) for view in (source, written)]
        if steps[0] != steps[1] or min(source.shape[-2:]) < _FEWEST_LINES:
            host.copy_into(written, host.transposed(source), options)
        else:
            pair = (source, written) if steps[0] else (host.transposed(source), host.transposed(written))
            transpose_kernel.launch(*host.with_fewest_axes(*pair, whole=2), **options)
    return out
