"""`elementwise`: any function of scalars, over tensors of any rank and strides."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import ctm_py as ctm
import cute_py as cute

THREADS = 256
VECTOR_BITS = 128


@ctm.kernel(block=THREADS)
def elementwise_kernel(fn: ctm.Const[Callable[..., Any]], *inputs: cute.Tensor, out: cute.TensorMut) -> None:
    """Each thread takes one vector along the last axis."""
    for tensor in inputs:
        same = tensor.rank == out.rank and all(a == b for a, b in zip(tensor.shape, out.shape, strict=True))
        ctm.require(same, f"`{tensor.name}` must have the shape of `out`")
    width = VECTOR_BITS // max(min(tensor.dtype.bits for tensor in (*inputs, out)), 8)
    vectors = [tensor.T.zipped_divide((width,)) for tensor in (*inputs, out)]
    count = out.T.zipped_divide((width,))[0, None].size
    ctm.launch_with(grid=cute.ceil_div(count, THREADS))

    cute.follow_previous_kernel()
    index = ctm.thread.index_1d()
    if index < count:
        which = cute.idx2crd(index.to(count.dtype), vectors[-1].shape[1])
        *sources, destination = (tensor.slice(((None,), which)) for tensor in vectors)
        left = out.shape[-1] - which[0] * width
        if left >= width:
            destination.store(cute.apply(fn, *(source.load() for source in sources)))
        else:
            for k in ctm.runtime_range(left, unroll=1):
                destination[k] = fn(*(source[k] for source in sources))


@functools.lru_cache(maxsize=1024)
def fewest_axes(
    shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...]
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The same elements in the order of the last tensor's memory, with axes merged where every tensor allows."""
    axes = sorted((axis for axis, extent in enumerate(shape) if extent != 1), key=lambda axis: -abs(strides[-1][axis]))
    merged: list[tuple[int, tuple[int, ...]]] = []
    for axis in axes:
        extent, steps = shape[axis], tuple(tensor[axis] for tensor in strides)
        if merged and merged[-1][1] == tuple(step * extent for step in steps):
            extent *= merged.pop()[0]
        merged.append((extent, steps))
    extents, by_axis = zip(*merged or [(1, (1,) * len(strides))], strict=True)
    return extents, list(zip(*by_axis, strict=True))


def _launch(fn: Callable[..., Any], views: list[ctm.ArrayView], options: dict[str, Any]) -> None:
    shape, strides = fewest_axes(views[-1].shape, tuple(view.strides for view in views))
    *inputs, out = (view.with_layout(shape, own) for view, own in zip(views, strides, strict=True))
    elementwise_kernel.launch(fn, *inputs, out=out, **options)


def identity(value: Any) -> Any:
    return value


def copy_into(destination: ctm.ArrayView, source: ctm.ArrayView, options: dict[str, Any]) -> None:
    """For arrays of one shape that do not overlap."""
    _launch(identity, [source, destination], options)


@ctm.replayed
def elementwise(fn: Callable[..., Any], *tensors: Any, out: Any = None, **options: Any) -> Any:
    """`fn` of the tensors' elements, broadcast as in NumPy. The result has the type that `fn` returns, or `out`'s.

    `options` are those of a launch: `arch`, `backend`, `device`, `stream` and `debug`.
    """
    if not callable(fn) or not tensors:
        raise ctm.LaunchError("elementwise takes a function and then at least one tensor")
    inputs = [ctm.as_array_view(tensor, f"tensors[{index}]") for index, tensor in enumerate(tensors)]
    shape = inputs[0].shape
    if any(view.shape != shape for view in inputs):
        try:
            shape = np.broadcast_shapes(*(view.shape for view in inputs))
        except ValueError:
            raise ctm.LaunchError(
                f"the shapes {', '.join(str(view.shape) for view in inputs)} do not broadcast"
            ) from None
    if out is None:
        out = ctm.empty(shape, ctm.result_type(fn, *(view.dtype for view in inputs)), like=inputs[0])
    result = ctm.as_array_view(out, "out")
    try:
        inputs = [view.broadcast_to(result.shape) for view in inputs]
    except ValueError:
        raise ctm.LaunchError(f"`out` has the shape {result.shape}, but the result has {shape}") from None

    # In place is safe, but a shifted or reordered view of the output would be overwritten before it is read.
    if any(view[:4] != result[:4] and view.may_overlap(result) for view in inputs):
        scratch = ctm.as_array_view(ctm.empty(result.shape, result.dtype, like=result))
        _launch(fn, [*inputs, scratch], options)
        copy_into(result, scratch, options)
    else:
        _launch(fn, [*inputs, result], options)
    return out
