"""The gradients of an element-wise function's inputs, from the derivatives of its trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import ctm_py as ctm
from cute_layout import ceil_div

from ..mma.operands import vector_size
from .copying import fill
from .gradient_kernels import ScalarFunction, column_sums_kernel, gradients_kernel, row_sums_kernel, sum_type
from .staging import scratch
from .views import with_fewest_axes

_TERMS, _MOST_TERMS = 32, 128  # that one thread adds; the last launch may take more, to save another
_BUSY_THREADS = 1 << 16  # with fewer results than this, one thread for each would leave the GPU idle


def _chained(fn: ScalarFunction, positions: tuple[int, ...]) -> Callable[..., list[ctm.Scalar]]:
    return lambda gradient, *values: [gradient * slope for slope in ctm.grad(fn, positions)(*values)]


def _chained_one(fn: ScalarFunction, position: int) -> ScalarFunction:
    return lambda gradient, *values: gradient * ctm.grad(fn, position)(*values)


def _identity(value: ctm.Number) -> ctm.Number:
    return value


def _parts(terms: int, results: int) -> int:
    return 1 if terms <= (_MOST_TERMS if results >= _BUSY_THREADS else _TERMS) else ceil_div(terms, _TERMS)


def _sum_into(
    result: ctm.ArrayView, fn: ScalarFunction, inputs: Sequence[ctm.ArrayView], options: ctm.LaunchOptions
) -> None:
    """Adds `fn` of the inputs over the axes along which the new row-major `result` broadcasts to them."""
    shape = inputs[0].shape
    spread = result.broadcast_to(shape)
    along_rows = not [stride for extent, stride in zip(shape, spread.strides, strict=True) if extent > 1][-1]
    spread, *inputs = with_fewest_axes(spread, *inputs, whole=0)  # which puts the summed axes last
    rank, axes = sum(1 for stride in spread.strides if stride), range(len(spread.shape))
    kept, summed = spread.shape[:rank], spread.shape[rank:]
    if along_rows:
        width = max(vector_size(view.dtype) for view in inputs)
        parts = _parts(math.prod(summed[:-1]) * ceil_div(summed[-1], width), result.size)
        kernel, staged, final = row_sums_kernel, (*kept, parts), ((*kept, 1), (*spread.strides[:rank], 1))
    else:
        inputs = [view.permute(*axes[rank:], *axes[:rank]) for view in inputs]
        parts = _parts(math.prod(summed), result.size)
        kernel, staged, final = column_sums_kernel, (parts, *kept), ((1, *kept), (0, *spread.strides[:rank]))
    if parts == 1:
        return kernel.launch(fn, *inputs, out=result.with_layout(*final), **options)
    partials = scratch(staged, sum_type(result.dtype), like=result)
    kernel.launch(fn, *inputs, out=partials, **options)
    _sum_into(result.with_layout(*final), _identity, [partials], options)


def store_gradients(
    results: Mapping[int, ctm.ArrayView],
    fn: ScalarFunction,
    gradient: ctm.ArrayView,
    inputs: Sequence[ctm.ArrayView],
    options: ctm.LaunchOptions,
) -> None:
    """From the `gradient` of `fn(*inputs)`, element by element, those of the inputs at some positions.

    The inputs are broadcast to the gradient's shape. `results` has a new row-major array for each position, in that
    input's own shape.
    """
    if not gradient.size:
        for result in results.values():
            fill(result, 0, options)
        return
    whole = {at: result.broadcast_to(gradient.shape) for at, result in results.items() if result.size == gradient.size}
    if whole:
        views = with_fewest_axes(*whole.values(), gradient, *inputs, whole=0)
        outs, sources = tuple(views[: len(whole)]), views[len(whole) :]
        gradients_kernel.launch(_chained(fn, tuple(whole)), *sources, outs=outs, **options)
    for position, result in results.items():
        if position not in whole:
            _sum_into(result, _chained_one(fn, position), [gradient, *inputs], options)
