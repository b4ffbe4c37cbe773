"""`topk`, as a tournament: each team of threads keeps the best of one segment of a row, until one segment is left."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from .matrices import as_rows, written_as_rows

_MOST_K, _FEWEST_THREADS, _LAST_INDEX = 1024, 128, ctm.Int32.max
_TYPES = (ctm.Float16, ctm.BFloat16, ctm.Float32, ctm.Float64, ctm.Int32, ctm.Int64)


@dataclass(frozen=True)
class Team:
    """So many `threads`, with so many `items` each, find the best `count` of a segment."""

    threads: int
    items: int
    count: int


@host.cached
def _team_for(length: int, k: int) -> Team:
    count = 1 << (k - 1).bit_length()
    threads = ctm.warp.SIZE if length <= 256 and count <= ctm.warp.SIZE else max(count, 256)
    return Team(threads, 4 if threads == _MOST_K else 8, count)


@ctm.kernel
def topk_kernel(
    x: cute.Tensor,
    places: cute.Tensor | None,
    values: cute.TensorMut,
    indices: cute.TensorMut,
    team: ctm.Const[Team],
    largest: ctm.Const[bool],
) -> None:
    """`x` is (rows, n), and the results are (rows, segments, k). `places` are x's indices, after an earlier round."""
    (rows, segments, k), block = values.shape, max(team.threads, _FEWEST_THREADS)
    ctm.require_tensor(indices, shape=values.shape)
    ctm.launch_with(block=block, grid=cute.ceil_div(ctm.Int64(rows) * segments * team.threads, block))
    which, member = divmod(ctm.thread.index_1d(), team.threads)
    row, segment = divmod(which, max(segments, 1))

    def own(matrix: cute.Tensor) -> cute.Tensor:
        return matrix[min(row, rows - 1), :].local_tile(team.items, segment * team.threads + member)

    # Padding ranks after every real value, since a tie goes to the lower index.
    worst = (-math.inf if largest else math.nan) if x.dtype.is_float else x.dtype.min if largest else x.dtype.max
    cute.follow_previous_kernel()
    is_real = own(x).in_bounds()
    numbers = own(x).coordinates().load()[1] if places is None else own(places).load(is_real)
    numbers = cute.where(is_real, numbers.to(ctm.Int32), _LAST_INDEX)
    select = cute.warp_topk if team.threads == ctm.warp.SIZE else cute.block_topk
    value, index = select(own(x).load(is_real, worst), team.count, indices=numbers, largest=largest, spread=True)
    if row < rows and member < k:
        values[row, segment, member], indices[row, segment, member] = value, indices.dtype(index)


@ctm.kernel(block=256)
def scatter_kernel(values: cute.Tensor, indices: cute.Tensor, out: cute.TensorMut) -> None:
    """out[row, indices[row, place]] = values[row, place]."""
    ctm.require_tensor(indices, shape=values.shape)
    ctm.launch_with(grid=cute.ceil_div(values.size, 256))
    cute.follow_previous_kernel()
    row, place = divmod(ctm.thread.index_1d(), max(values.shape[1], 1))
    if row < values.shape[0]:
        index = indices[row, place]
        assert 0 <= index < out.shape[1], "`indices` must lie within the axis"
        out[row, index] = values[row, place]


def _axis_last(view: ctm.ArrayView, axis: int) -> ctm.ArrayView:
    return view.permute(*(other for other in range(len(view.shape)) if other != axis), axis)


def _checked_axis(view: ctm.ArrayView, axis: int) -> int:
    if not isinstance(axis, int) or not -len(view.shape) <= axis < len(view.shape):
        raise ctm.LaunchError(f"an array of the shape {view.shape} has no axis {axis!r}")
    return axis % len(view.shape)


def _resized(shape: tuple[int, ...], axis: int, extent: int) -> tuple[int, ...]:
    return *shape[:axis], extent, *shape[axis + 1 :]


def _fake_backward(gradient: Any, indices: object, length: int, axis: int = -1) -> object:
    return gradient.new_empty(_resized(gradient.shape, axis % gradient.ndim, length))


_BACKWARD_OP = "topk_backward(Tensor gradient, Tensor indices, SymInt length, SymInt axis=-1) -> Tensor"


@library.function(ops=[library.Op(_BACKWARD_OP, _fake_backward)])
def topk_backward(
    gradient: ctm.ArrayT, indices: ctm.Array, length: int, axis: int = -1, **options: Unpack[ctm.LaunchOptions]
) -> ctm.ArrayT:
    """The gradient of an `x` with that `length` along the axis, from that of its values."""
    incoming, places = ctm.as_array_view(gradient, "gradient"), ctm.as_array_view(indices, "indices")
    axis = _checked_axis(incoming, axis)
    made: ctm.ArrayT = ctm.empty(_resized(incoming.shape, axis, length), incoming.dtype, like=incoming)
    with written_as_rows(_axis_last(ctm.as_array_view(made), axis), options) as written:
        host.fill(written, 0, options)
        scatter_kernel.launch(*(as_rows(_axis_last(v, axis), options) for v in (incoming, places)), written, **options)
    return made


def _gradients(gradient: Any, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, object]:
    axis, options = arguments["axis"], library.launch_options(arguments)
    return {"x": topk_backward(gradient[0], arguments["result1"], arguments["x"].shape[axis], axis, **options)}


def _fake(x: Any, k: int, axis: int = -1, largest: bool = True) -> object:
    import torch

    shape = _resized(x.shape, axis % x.ndim, k)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


@library.function(
    backward=ctm.Backward(_gradients, keeps_result=True, saves=lambda arguments: ["result1"]),
    ops=[library.Op("topk(Tensor x, SymInt k, SymInt axis=-1, bool largest=True) -> (Tensor, Tensor)", _fake)],
)
def topk(
    x: ctm.ArrayT,
    k: int,
    axis: int = -1,
    largest: bool = True,
    *,
    out: tuple[ctm.ArrayT, ctm.ArrayT] | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> tuple[ctm.ArrayT, ctm.ArrayT]:
    """The `k` greatest values along an axis, greatest first, and their i64 indices; or the least, least first.

    NaN is the greatest, and ties go to the lowest index. `k` is at most 1,024. `options` are those of a launch.
    """
    source = ctm.as_array_view(x, "x")
    axis = _checked_axis(source, axis)
    if source.dtype not in _TYPES:
        raise ctm.LaunchError(f"`x` must hold f16, bf16, f32, f64, i32 or i64, not {source.dtype.short_name}")
    if not isinstance(k, int) or not 0 <= k <= min(source.shape[axis], _MOST_K):
        raise ctm.LaunchError(f"`k` must be from 0 to {min(source.shape[axis], _MOST_K)}, not {k!r}")
    if source.shape[axis] >= _LAST_INDEX:
        raise ctm.LaunchError(f"topk takes fewer than 2^31 values along its axis, not {source.shape[axis]}")
    if out is not None and (not isinstance(out, tuple | list) or len(out) != 2):
        raise ctm.LaunchError("`out` of topk is a pair of arrays, for the values and the indices")
    shape = _resized(source.shape, axis, k)
    best, values = host.output(out[0] if out else None, "out[0]", shape, source, source.dtype)
    chosen, indices = host.output(out[1] if out else None, "out[1]", shape, source, ctm.Int64)
    host.require_one_device(x=source, values=values, indices=indices)
    if not values.size:
        return best, chosen

    rows, places = as_rows(_axis_last(source, axis), options), None
    while True:
        team = _team_for(rows.shape[1], k)
        if (segments := cute.ceil_div(rows.shape[1], team.threads * team.items)) == 1:
            break
        kept = [host.scratch((rows.shape[0], segments, k), dtype, like=rows) for dtype in (rows.dtype, ctm.Int32)]
        topk_kernel.launch(rows, places, *kept, team, bool(largest), **options)
        rows, places = (view.with_layout((view.shape[0], segments * k), (segments * k, 1)) for view in kept)
    with contextlib.ExitStack() as stack:
        results = []
        for view in (values, indices):
            safe = stack.enter_context(host.written_safely(view, options, apart=[rows]))
            matrix = stack.enter_context(written_as_rows(_axis_last(safe, axis), options))
            results.append(matrix.with_layout((matrix.shape[0], 1, k), (matrix.strides[0], 0, matrix.strides[1])))
        topk_kernel.launch(rows, places, *results, team, bool(largest), **options)
    return best, chosen
