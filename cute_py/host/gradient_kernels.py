"""The kernels behind the gradients of an element-wise function.

A broadcast input's gradient is a sum. Each thread adds every `parts`-th term in turn, and further launches add the
parts likewise. So the order depends only on the shapes and strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import ctm_py as ctm
from cute_layout import ceil_div, idx2crd

from ..collective.dependent_launch import follow_previous_kernel
from ..mma.operands import vector_size
from ..tensor.fragment import Fragment, apply, full
from ..tensor.tensor import Tensor, TensorMut

ScalarFunction = Callable[..., ctm.Number]

_THREADS, _LOADS_IN_FLIGHT = 256, 4


def _vectors(tensors: Sequence[Tensor], width: int) -> list[Tensor]:
    """Each as (a vector, its place). A place has the axes in reverse, so the contiguous one comes first."""
    return [tensor.T.zipped_divide((width,)) for tensor in tensors]


def _at(vectors: Sequence[Tensor], place: Sequence[ctm.Index]) -> list[Tensor]:
    return [tensor.slice(((None,), tuple(place))) for tensor in vectors]


def _own_place(counts: Sequence[ctm.Index]) -> tuple[ctm.Bool, tuple[ctm.Index, ...]]:
    """Launches a thread for each place. Gives whether this one has any, and which."""
    count = math.prod(counts)
    ctm.launch_with(grid=ceil_div(count, _THREADS))
    follow_previous_kernel()
    index = ctm.thread.index_1d()
    return index < count, idx2crd(index.to(count.dtype), tuple(counts))  # type: ignore[attr-defined]


def _counts(tensor: Tensor, width: int) -> tuple[ctm.Index, ...]:
    return ceil_div(tensor.shape[-1], width), *tensor.shape[-2::-1]


def sum_type(dtype: ctm.DType) -> ctm.DType:
    return ctm.Float64 if dtype is ctm.Float64 else ctm.Float32


@ctm.kernel(block=_THREADS)
@ctm.traced
def gradients_kernel(
    fn: ctm.Const[Callable[..., Sequence[ctm.Scalar]]], *inputs: Tensor, outs: tuple[TensorMut, ...]
) -> None:
    """`fn` gives a value for each of `outs`. All tensors have one shape."""
    for tensor in (*inputs, *outs[1:]):
        ctm.require_tensor(tensor, shape=outs[0].shape)
    width = max(vector_size(tensor.dtype) for tensor in (*inputs, *outs))
    has_work, place = _own_place(_counts(outs[0], width))
    if has_work:
        sources = _at(_vectors(inputs, width), place)
        destinations = [out.T.zipped_divide((width,)).slice(((None,), place)) for out in outs]
        left = outs[0].shape[-1] - place[0] * width
        if left >= width:
            results = [fn(*values) for values in zip(*[source.load() for source in sources], strict=True)]
            for destination, values in zip(destinations, zip(*results, strict=True), strict=True):
                destination.store(Fragment(values))
        else:
            for k in ctm.runtime_range(left, unroll=1):
                for destination, value in zip(destinations, fn(*[source[k] for source in sources]), strict=True):
                    destination[k] = value


@ctm.kernel(block=_THREADS)
@ctm.traced
def column_sums_kernel(fn: ctm.Const[ScalarFunction], *inputs: Tensor, out: TensorMut) -> None:
    """The inputs are (summed..., kept...), and `out` is (parts, kept...)."""
    summed, parts, dtype = inputs[0].shape[: 1 - out.rank], out.shape[0], sum_type(out.dtype)
    for tensor in inputs:
        ctm.require_tensor(tensor, shape=(*summed, *out.shape[1:]))
    width = max(vector_size(tensor.dtype) for tensor in inputs)
    vectors = _vectors(inputs, width)
    has_work, (*place, part) = _own_place(_counts(out, width))

    def row(index: ctm.Index) -> list[Tensor]:
        return _at(vectors, (*place, *idx2crd(index, summed[::-1])))

    if has_work:
        destination = out.T.zipped_divide((width,)).slice(((None,), (*place, part)))
        left = out.shape[-1] - place[0] * width
        if left >= width:
            totals = full((width,), 0, dtype)
            for index in ctm.runtime_range(part, math.prod(summed), parts, unroll=_LOADS_IN_FLIGHT):
                totals += apply(fn, *[source.load() for source in row(index)]).to(dtype)
            destination.store(totals)
        else:
            for k in ctm.runtime_range(left, unroll=1):
                total = dtype(0)
                for index in ctm.runtime_range(part, math.prod(summed), parts, unroll=1):
                    total += dtype(fn(*[source[k] for source in row(index)]))
                destination[k] = total


@ctm.kernel(block=_THREADS)
@ctm.traced
def row_sums_kernel(fn: ctm.Const[ScalarFunction], *inputs: Tensor, out: TensorMut) -> None:
    """The inputs are (kept..., summed...), and `out` is (kept..., parts)."""
    summed, parts, dtype = inputs[0].shape[out.rank - 1 :], out.shape[-1], sum_type(out.dtype)
    for tensor in inputs:
        ctm.require_tensor(tensor, shape=(*out.shape[:-1], *summed))
    width = max(vector_size(tensor.dtype) for tensor in inputs)
    vectors, counts = _vectors(inputs, width), _counts(inputs[0], width)[: len(summed)]
    has_work, (part, *place) = _own_place(out.shape[::-1])
    if has_work:
        total = dtype(0)
        for index in ctm.runtime_range(part, math.prod(counts), parts, unroll=1):
            within = idx2crd(index, counts)
            sources, left = _at(vectors, (*within, *place)), summed[-1] - within[0] * width
            if left >= width:
                total += apply(fn, *[source.load() for source in sources]).to(dtype).sum()
            else:
                for k in ctm.runtime_range(left, unroll=1):
                    total += dtype(fn(*[source[k] for source in sources]))
        out.T[part, *place] = total
