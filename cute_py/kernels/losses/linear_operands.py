"""The operands of `linear_cross_entropy`, checked and brought to matrices."""

from __future__ import annotations

import itertools
import math

import ctm_py as ctm
from cute_py import host

from .targets import Targets, checked_targets


def flattened(view: ctm.ArrayView, whole: int, options: ctm.LaunchOptions) -> ctm.ArrayView:
    """With one axis in place of all before the last `whole`. It is copied if the strides do not allow that."""
    cut = len(view.shape) - whole
    axes = [(extent, stride) for extent, stride in zip(view.shape[:cut], view.strides, strict=False) if extent != 1]
    if all(outer == extent * stride for (_, outer), (extent, stride) in itertools.pairwise(axes)):
        shape = math.prod(view.shape[:cut]), *view.shape[cut:]
        return view.with_layout(shape, (axes[-1][1] if axes else 0, *view.strides[cut:]))
    packed = host.scratch(view.shape, view.dtype, like=view)
    if view.size:
        host.copy_into(packed, view, options)
    return packed.with_layout((math.prod(view.shape[:cut]), *view.shape[cut:]), packed.strides[cut - 1 :])


def checked_operands(
    x: ctm.Array, weight: ctm.Array, target: ctm.Array, ignore_index: int, reduction: str, label_smoothing: float
) -> tuple[ctm.ArrayView, ctm.ArrayView, Targets]:
    hidden, matrix = host.float_view(x, "x"), host.float_view(weight, "weight")
    if hidden.dtype is not matrix.dtype or hidden.itemsize != 2:
        types = f"{hidden.dtype.short_name} and {matrix.dtype.short_name}"
        raise ctm.LaunchError(f"`x` and `weight` must both hold f16 or both bf16, not {types}")
    if len(matrix.shape) != 2 or matrix.shape[1] != hidden.shape[-1] or not matrix.shape[0]:
        raise ctm.LaunchError(f"`weight` has the shape {matrix.shape}, but must be (classes, {hidden.shape[-1]})")
    targets = checked_targets(target, hidden.shape[:-1], ignore_index, reduction, label_smoothing)
    host.require_one_device(x=hidden, weight=matrix, target=targets.labels)
    return hidden, matrix, targets
