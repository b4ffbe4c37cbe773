"""The host's side of the row kernels: the choice of a `RowConfig`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import ctm_py as ctm
import cute_py as cute
from cute_py import host

from .row import RowConfig

_LARGEST_CLUSTER = 8
_THREADS = 256
_VECTORS = 4
_SCALARS = 16  # in place of vectors, where a row is not aligned
_SHORTEST_PEELED = 300
_KEPT_BYTES = 16 << 10  # in each block for each reduction, while the cluster can still grow
_MOST_KEPT_BYTES = 64 << 10
_MANY_ROWS = 1024
_FEWEST_ROWS_ACROSS = 4096


def float_output(array: ctm.ArrayT | None, name: str, like: ctm.ArrayView) -> tuple[ctm.ArrayT, ctm.ArrayView]:
    result, view = host.output(array, name, like.shape, like)
    return result, host.float_view(view, name)


def with_axis_last(view: ctm.ArrayView, axis: int) -> ctm.ArrayView:
    rank = len(view.shape)
    if not hasattr(axis, "__index__") or not -rank <= operator.index(axis) < rank:
        raise ctm.LaunchError(f"`axis` is {axis!r}, but `x` has the shape {view.shape}")
    return view.permute(*(other for other in range(rank) if other != axis % rank), axis % rank)


def lies_across(x: ctm.ArrayView) -> bool:
    """Whether neighbours in memory belong to different rows, as the columns of a row-major matrix do."""
    return abs(x.strides[-1]) > 1 and any(abs(s) == 1 and n >= 8 for n, s in zip(x.shape, x.strides, strict=True))


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def choose_streamed(x: ctm.ArrayView, length: int | None = None) -> RowConfig:
    """For a kernel that reads its rows once. Lengths go by powers of two, so a new one seldom needs a new build."""
    length, width = x.shape[-1] if length is None else length, cute.vector_size(x.dtype)
    if lies_across(x) and math.prod(x.shape[:-1]) >= _FEWEST_ROWS_ACROSS:
        return RowConfig(1, _SCALARS, threads=1)
    return _spread(length, width if host.has_vectors(x) and length % width == 0 else 1)


def _spread(length: int, width: int) -> RowConfig:
    count, most = _power_of_two(length // width), _VECTORS if width > 1 else _SCALARS
    threads = min(max(count // most, 8), count, _THREADS)
    return RowConfig(width, min(count // threads, most), threads)


def _can_peel(views: Sequence[ctm.ArrayView]) -> bool:
    alike = len({(view.itemsize, host.misalignment(view)) for view in views}) == 1
    return alike and views[0].shape[-1] >= _SHORTEST_PEELED and all(view.strides[-1] == 1 for view in views)


def choose_kept(
    kept: Sequence[ctm.ArrayView], written: Sequence[ctm.ArrayView], options: ctm.LaunchOptions, reductions: int = 1
) -> RowConfig:
    """For a kernel that reads the rows of the `kept` tensors again after each of its reductions."""
    x, width = kept[0], cute.vector_size(kept[0].dtype)
    length, target, config = x.shape[-1], ctm.placement(x, **options).target, choose_streamed(x)
    if config.width == 1 and _can_peel([*kept, *written]):
        body = length - length % width
        peeled = _with_kept_pieces(_spread(body, width), body, kept, target, reductions)
        if peeled.kept == 2:  # each thread pays for the row's ends, so fewer take more
            peeled = replace(peeled, threads=peeled.threads // 2, vectors=peeled.vectors * 2)
        if peeled.kept:
            return replace(peeled, peeled=True)
    return _with_kept_pieces(config, length, kept, target, reductions)


def _with_kept_pieces(
    config: RowConfig, length: int, kept: Sequence[ctm.ArrayView], target: ctm.Target, reductions: int
) -> RowConfig:
    # Registers that a row leaves empty cost resident rows, unless the rows are too few to fill the GPU anyway.
    wasteful = config.width > 1 and config.threads >= _THREADS // 2 and length <= config.piece * 3 // 4
    if wasteful and kept[0].size >= _MANY_ROWS * length and target.supports("cp.async"):
        return replace(config, vectors=config.vectors // 2, threads=config.threads // 2, kept=4)
    if length <= config.piece or config.threads == 1:
        return replace(config, kept=int(length <= config.piece))
    capacity, column_bytes = _power_of_two(length), sum(view.itemsize for view in kept)
    wanted = _power_of_two(cute.ceil_div(capacity * column_bytes, _KEPT_BYTES * reductions))
    blocks = min(wanted, _LARGEST_CLUSTER if target.supports("clusters") else 1)
    # The fewer blocks share an SM, the more threads each needs to keep its loads in flight.
    block_bytes = capacity // blocks * column_bytes
    config = replace(config, blocks=blocks, threads=_THREADS if block_bytes <= _MOST_KEPT_BYTES // 2 else 2 * _THREADS)
    if block_bytes > _MOST_KEPT_BYTES or not target.supports("cp.async"):
        return config
    config = replace(config, vectors=config.vectors // 2)  # shared memory is quick, so registers matter more
    return replace(config, kept=capacity // config.piece)
