"""Arrays of any rank as matrices with a row for each token."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator

import ctm_py as ctm
from cute_py import host


def _matrix(view: ctm.ArrayView) -> ctm.ArrayView | None:
    """None if the strides of the first axes do not allow it."""
    kept = [(extent, stride) for extent, stride in zip(view.shape[:-1], view.strides, strict=False) if extent != 1]
    if view.size and any(outer != extent * inner for (_, outer), (extent, inner) in itertools.pairwise(kept)):
        return None
    stride = kept[-1][1] if kept else view.shape[-1]
    return view.with_layout((math.prod(view.shape[:-1]), view.shape[-1]), (stride, view.strides[-1]))


def as_rows(view: ctm.ArrayView, options: ctm.LaunchOptions) -> ctm.ArrayView:
    """The array itself where that is possible, and else a copy."""
    if (matrix := _matrix(view)) is not None:
        return matrix
    packed = host.scratch(view.shape, view.dtype, like=view)
    host.copy_into(packed, view, options)
    return as_rows(packed, options)


@contextlib.contextmanager
def written_as_rows(view: ctm.ArrayView, options: ctm.LaunchOptions) -> Iterator[ctm.ArrayView]:
    written = view if _matrix(view) is not None else host.scratch(view.shape, view.dtype, like=view)
    yield as_rows(written, options)
    if written is not view:
        host.copy_into(view, written, options)
