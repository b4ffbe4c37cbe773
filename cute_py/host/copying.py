"""Copies and fills arrays where they are, by a launch."""

from __future__ import annotations

import ctm_py as ctm
from cute_layout import ceil_div, idx2crd

from ..collective.dependent_launch import follow_previous_kernel
from ..mma.operands import vector_size
from ..tensor.tensor import Tensor, TensorMut
from .views import with_fewest_axes

_THREADS = 256


@ctm.kernel(block=_THREADS)
@ctm.traced
def copy_kernel(source: Tensor, out: TensorMut) -> None:
    """Each thread takes one vector along the last axis."""
    ctm.require_tensor(source, shape=out.shape)
    width = max(vector_size(source.dtype), vector_size(out.dtype))
    sources, destinations = source.T.zipped_divide((width,)), out.T.zipped_divide((width,))
    count = destinations[0, None].size
    ctm.launch_with(grid=ceil_div(count, _THREADS))

    follow_previous_kernel()
    index = ctm.thread.index_1d()
    if index < count:
        which = idx2crd(index.to(count.dtype), destinations.shape[1])  # type: ignore[attr-defined]
        vector, destination = sources.slice(((None,), which)), destinations.slice(((None,), which))
        left = out.shape[-1] - which[0] * width
        if left >= width:
            destination.store(vector.load())
        else:
            for k in ctm.runtime_range(left, unroll=1):
                destination[k] = vector[k]


@ctm.kernel(block=_THREADS)
@ctm.traced
def fill_kernel(out: TensorMut, value: ctm.Const[float]) -> None:
    ctm.launch_with(grid=ceil_div(out.size, _THREADS))
    follow_previous_kernel()
    index = ctm.thread.index_1d()
    if index < out.size:
        out.T[index.to(out.size.dtype)] = out.dtype(value)  # type: ignore[attr-defined]


def copy_into(destination: ctm.ArrayView, source: ctm.ArrayView, options: ctm.LaunchOptions) -> None:
    """For arrays of one shape that do not overlap."""
    if source.shape != destination.shape:
        raise ctm.LaunchError(f"cannot copy an array of the shape {source.shape} into one of {destination.shape}")
    if source.may_overlap(destination):
        raise ctm.LaunchError("the source of a copy overlaps its destination. Copy it to a `scratch` array first.")
    destination, source = with_fewest_axes(destination, source, whole=0)
    copy_kernel.launch(source, destination, **options)


def fill(destination: ctm.ArrayView, value: float, options: ctm.LaunchOptions) -> None:
    """Each value is a kernel of its own."""
    fill_kernel.launch(with_fewest_axes(destination, whole=0)[0], value, **options)
