"""The backward of a grouped GEMM's epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from ..matmul.autograd import of_f32_products, products_read
from ..pointwise.call import ScalarFunction, identity, map_into
from .formats import Plain
from .launch import multiply_groups, offsets_view

_THREADS, _WARP = 256, ctm.warp.SIZE


@ctm.kernel(block=_THREADS)
def row_groups_kernel(offsets: cute.Tensor, groups: cute.TensorMut) -> None:
    """Each row's group, or -1 for a row that is in none."""
    ctm.launch_with(grid=cute.ceil_div(groups.size, _THREADS))
    cute.follow_previous_kernel()
    if (row := ctm.thread.index_1d()) < groups.size:
        low, high = ctm.Int32(0), ctm.Int32(offsets.size)
        while low < high:
            middle = (low + high) // 2
            is_past = offsets[middle] <= row
            low, high = ctm.where(is_past, middle + 1, low), ctm.where(is_past, high, middle)
        groups[row] = ctm.where(low < offsets.size, low, -1)


@ctm.kernel(block=_THREADS)
def spread_groups_kernel(values: cute.Tensor, groups: cute.Tensor, out: cute.TensorMut) -> None:
    """out[row] = values[groups[row]], a warp to a row."""
    ctm.launch_with(grid=cute.ceil_div(out.shape[0], _THREADS // _WARP))
    cute.follow_previous_kernel()
    if (row := ctm.thread.index_1d() // _WARP) < out.shape[0]:
        group = max(groups[row], 0)
        for column in range(ctm.warp.lane(), out.shape[1], _WARP):
            out[row, column] = values[group, column]


@ctm.kernel(block=_THREADS)
def sum_groups_kernel(values: cute.Tensor, offsets: cute.Tensor, out: cute.TensorMut) -> None:
    """out[group] = the sum of its rows, in a fixed order. A lane takes a column, and a warp every eighth row."""
    ctm.launch_with(grid=(cute.ceil_div(out.shape[1], _WARP), out.shape[0]))
    sums = cute.shared_tensor(ctm.Float32, (_WARP, _THREADS // _WARP))
    group, column, total = ctm.block.index(1), ctm.block.index(0) * _WARP + ctm.warp.lane(), ctm.Float32(0)
    warp = ctm.warp.index()
    cute.follow_previous_kernel()
    if column < out.shape[1]:
        start, stop = 0 if group == 0 else max(offsets[group - 1], 0), min(offsets[group], values.shape[0])
        for row in ctm.runtime_range(start + warp, stop, _THREADS // _WARP, unroll=8):
            total += values[row, column]
    sums[ctm.warp.lane(), warp] = total
    ctm.block.sync()
    if warp == 0 and column < out.shape[1]:
        out[group, column] = out.dtype(sums[ctm.warp.lane(), :].load().sum())


def _within_groups(function: ScalarFunction) -> ScalarFunction:
    """It takes the row's group last. Rows in none may hold anything, and have no gradient."""
    return lambda *values: ctm.where(values[-1] >= 0, function(*values[:-1]), 0)


def _fake_backward(
    epilogue: object,
    gradient: Any,
    a: Any,
    b: object,
    offsets: object,
    inputs: list[Any],
    wanted: list[int],
    *gate: Any,
) -> object:
    is_gated = bool(gate) and gate[0] is not None
    likes = [*[gradient.new_empty(gradient.shape, dtype=a.dtype)] * (1 + is_gated), *inputs]
    return [likes[position].new_empty(likes[position].shape) for position in wanted]


_BACKWARD_OP = library.Op(
    "grouped_epilogue_backward(Function epilogue, Tensor gradient, Tensor a, Tensor b, Tensor offsets, "
    "Tensor[] inputs, SymInt[] wanted, Tensor? gate=None) -> Tensor[]",
    _fake_backward,
)


@library.function(needs=["tma"], ops=[_BACKWARD_OP])
def grouped_epilogue_backward(
    epilogue: ScalarFunction,
    gradient: ctm.ArrayT,
    a: ctm.Array,
    b: ctm.Array,
    offsets: ctm.Array,
    *inputs: ctm.Array,
    wanted: Sequence[int],
    gate: ctm.Array | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> tuple[ctm.ArrayT, ...]:
    """The gradients of the epilogue's arguments at the `wanted` positions. A product's has the operands' type.

    The products that the derivatives read are computed again, in f32. An input that differs by group is first spread
    over the rows.
    """
    given, ends = ctm.as_array_view(gradient, "gradient"), offsets_view(offsets)
    rights, own = [b] if gate is None else [b, gate], [ctm.as_array_view(tensor) for tensor in inputs]
    groups, incoming = (
        host.scratch((given.shape[0], 1), ctm.Int32, given),
        host.scratch(given.shape, given.dtype, given),
    )
    row_groups = groups.with_layout(given.shape[:1], (1,))
    row_groups_kernel.launch(ends, row_groups, **options)
    groups = groups.broadcast_to(given.shape)
    map_into(incoming, _within_groups(identity), [given, groups], options)

    arguments: list[ctm.ArrayView] = []
    for right, is_read in zip(rights, products_read(epilogue, tuple(wanted), len(rights), own), strict=True):
        arguments.append(host.scratch(given.shape, ctm.Float32, given) if is_read else incoming)
        if is_read:
            multiply_groups(Plain(a, [right]), ends, arguments[-1], options)
    for view in own:
        arguments.append(
            view if len(view.shape) < 3 else host.scratch((given.shape[0], view.shape[2]), view.dtype, view)
        )
        if len(view.shape) == 3:
            spread_groups_kernel.launch(_by_group(view), row_groups, arguments[-1], **options)

    likes = [*[given._replace(dtype=ctm.as_array_view(a).dtype)] * len(rights), *own]
    made = {at: ctm.empty(likes[at].shape, likes[at].dtype, like=given) for at in wanted}
    results = {at: ctm.as_array_view(new) for at, new in made.items()}
    by_row = {at: host.scratch(arguments[at].shape, ctm.Float32, given) for at in wanted if len(likes[at].shape) == 3}
    function = _within_groups(of_f32_products(epilogue, len(rights)))
    values = [*(view.broadcast_to(given.shape) for view in arguments), groups]
    host.store_gradients(results | by_row, function, incoming, values, options)
    for at, rows in by_row.items():
        sum_groups_kernel.launch(rows, ends, _by_group(results[at]), **options)
    return tuple(made.values())


def _by_group(view: ctm.ArrayView) -> ctm.ArrayView:
    return view.permute(1, 0, 2).at(0)
