"""Brings a grouped GEMM's arrays into a form that its kernels take, and launches them."""

from __future__ import annotations

from collections.abc import Sequence

import ctm_py as ctm
from cute_py import GroupedTiles, host

from ..matmul.config import fusion_of
from ..pointwise.call import ScalarFunction
from .config import GroupedConfig, GroupedShape, choose_along_k
from .formats import Plain
from .kernel import check_offsets_kernel, grouped_gemm_kernel, groups_along_k_kernel


def _require_tma(target: ctm.Target) -> None:
    if not target.supports("tma"):
        raise ctm.KernelError(f"there is no grouped GEMM for {target}", remedy="Build it for sm_90a or newer.")


def offsets_view(offsets: ctm.Array, groups: int | None = None) -> ctm.ArrayView:
    ends = ctm.as_array_view(offsets, "offsets")
    if ends.dtype not in (ctm.Int32, ctm.Int64) or len(ends.shape) != 1:
        raise ctm.LaunchError(f"`offsets` must be a vector of i32 or i64, not {ends.shape} of {ends.dtype.short_name}")
    if groups is not None and ends.size != groups:
        raise ctm.LaunchError(f"`offsets` must have the end of each of the {groups} groups, but has {ends.size} items")
    if not 0 < ends.size <= GroupedTiles.MOST_GROUPS:
        raise ctm.LaunchError(f"there must be 1 to {GroupedTiles.MOST_GROUPS} groups, not {ends.size}")
    return ends


def broadcast_inputs(inputs: Sequence[ctm.Array], shape: GroupedShape) -> list[ctm.ArrayView]:
    """One of three axes has a row for each group."""
    groups, matrix = shape.groups, (shape.rows, shape.n)
    views = [ctm.as_array_view(array, f"inputs[{index}]") for index, array in enumerate(inputs)]
    for index, view in enumerate(views):
        if len(view.shape) == 3 and view.shape[:2] != (groups, 1):
            raise ctm.LaunchError(f"`inputs[{index}]` is {view.shape}, but one for each group is ({groups}, 1, N or 1)")
    return [
        host.broadcast_view(view, f"inputs[{index}]", (groups, *matrix) if len(view.shape) == 3 else matrix)
        for index, view in enumerate(views)
    ]


def multiply_groups(
    given: Plain,
    offsets: ctm.ArrayView,
    result: ctm.ArrayView,
    options: ctm.LaunchOptions,
    epilogue: ScalarFunction | None = None,
    inputs: Sequence[ctm.ArrayView] = (),
    *,
    config: GroupedConfig | None = None,
    trusted: bool = False,
) -> None:
    """Offsets that are `trusted` to rise to the last row save a launch."""
    shape = given.shape
    function, own = given.fused(epilogue, list(inputs))
    own = broadcast_inputs(own, shape)
    target, multiprocessors = ctm.placement(*given.views, offsets, result, *own, **options)
    _require_tma(target)
    if not result.size:
        return
    if not shape.k:
        if epilogue is not None:
            raise ctm.LaunchError("a grouped GEMM with an epilogue needs a K of at least 1")
        return host.fill(result, 0, options)
    operands, config = given.operands(offsets, options), config or given.choose(target, multiprocessors)
    apart = [*given.views, offsets, *(view for view in own if len(view.shape) == 3)]
    same = [view for view in own if len(view.shape) == 2]
    with host.written_safely(result, options, in_place=same, apart=apart, tma=True) as written:
        if not trusted:
            check_offsets_kernel.launch(offsets, shape.rows, written, **options)
        fusion = fusion_of(function, own, written)
        grouped_gemm_kernel.launch(
            operands, offsets, written, *own, columns=shape.n, fusion=fusion, config=config, **options
        )


def multiply_along_k(
    a: ctm.ArrayView,
    b: ctm.ArrayView,
    offsets: ctm.ArrayView,
    result: ctm.ArrayView,
    options: ctm.LaunchOptions,
    config: GroupedConfig | None = None,
) -> None:
    """result[group] = a[start:stop].T @ b[start:stop]."""
    target, multiprocessors = ctm.placement(a, b, offsets, result, **options)
    _require_tma(target)
    if not result.size or not a.shape[0]:
        return host.fill(result, 0, options)
    result = host.with_tidy_strides(result)
    if result.strides[1] == 1 != result.strides[2]:
        a, b, result = b, a, host.transposed(result)
    config = config or choose_along_k(target, multiprocessors, *result.shape)
    left, right = (host.loadable(view, options, rows_only=True) for view in (a, b))
    with host.written_safely(result, options, apart=[a, b, offsets], tma=True) as written:
        groups_along_k_kernel.launch(left, right, offsets, written, config, **options)
