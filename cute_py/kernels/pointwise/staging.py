"""Brings matrices into a form that TMA takes, by a copy where their own rows are not aligned."""

from __future__ import annotations

from typing import Any

import ctm_py as ctm

from .call import copy_into

TMA_BYTES = 16


def transposed(view: ctm.ArrayView) -> ctm.ArrayView:
    rank = len(view.shape)
    return view.permute(*range(rank - 2), rank - 1, rank - 2)


def with_tidy_strides(view: ctm.ArrayView) -> ctm.ArrayView:
    """An axis of one element may have any stride, so it gets one that suits TMA."""
    if 1 not in view.shape:
        return view
    strides = [TMA_BYTES if extent == 1 else stride for extent, stride in zip(view.shape, view.strides, strict=True)]
    if 1 not in strides[-2:] and 1 in view.shape[-2:]:
        strides[-1 if view.shape[-1] == 1 else -2] = 1
    return view.with_layout(view.shape, tuple(strides))


def has_tma_rows(view: ctm.ArrayView) -> bool:
    *pitches, step = view.strides
    aligned = all(pitch >= 0 and pitch * view.itemsize % TMA_BYTES == 0 for pitch in pitches)
    return step == 1 and aligned and view.address % TMA_BYTES == 0


def padded_matrices(shape: tuple[int, ...], dtype: Any, like: ctm.ArrayView) -> ctm.ArrayView:
    """New matrices whose rows are rounded up to what TMA takes."""
    padding = -shape[-1] % (TMA_BYTES // dtype.numpy.itemsize)
    return ctm.as_array_view(ctm.empty((*shape[:-1], shape[-1] + padding), dtype, like=like))


def loadable(view: ctm.ArrayView, options: dict[str, Any], rows_only: bool = False) -> ctm.ArrayView:
    """The same values, contiguous along the last axis or, unless `rows_only`, along the one before."""
    view = with_tidy_strides(view)
    if has_tma_rows(view) or (has_tma_rows(transposed(view)) and not rows_only):
        return view
    if abs(view.strides[-2]) < abs(view.strides[-1]) and not rows_only:
        return transposed(loadable(transposed(view), options, rows_only=True))
    padded = padded_matrices(view.shape, view.dtype, like=view)
    packed = padded.with_layout(view.shape, padded.strides)
    copy_into(packed, view, options)
    return packed
