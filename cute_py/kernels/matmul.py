"""`gemm`: checks the operands, brings them into a form that TMA takes, and launches the target's kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ctm_py as ctm

from .gemm_sm90 import hopper_gemm
from .pointwise import copy_into, elementwise

_TMA_BYTES = 16
_KERNELS = {"sm_90a": hopper_gemm}


def gemm_kernel(target: ctm.Target) -> ctm.Kernel:
    if target.name not in _KERNELS:
        raise ctm.KernelError(f"there is no gemm for {target}", remedy=f"Build it for {' or '.join(_KERNELS)}.")
    return _KERNELS[target.name]


def _has_tma_rows(view: ctm.ArrayView) -> bool:
    pitch, step = view.strides
    return step == 1 and pitch >= 0 and view.address % _TMA_BYTES == 0 and pitch * view.itemsize % _TMA_BYTES == 0


def _padded_like(view: ctm.ArrayView) -> ctm.ArrayView:
    """A new matrix of at least this shape whose rows TMA takes."""
    rows, columns = view.shape
    return ctm.as_array_view(
        ctm.empty((rows, columns + -columns % (_TMA_BYTES // view.itemsize)), view.dtype, like=view)
    )


def _loadable(view: ctm.ArrayView, options: dict[str, Any]) -> ctm.ArrayView:
    if _has_tma_rows(view) or _has_tma_rows(view.permute(1, 0)):
        return view
    if abs(view.strides[0]) < abs(view.strides[1]):
        return _loadable(view.permute(1, 0), options).permute(1, 0)
    padded = _padded_like(view)
    packed = padded.with_layout(view.shape, padded.strides)
    copy_into(packed, view, options)
    return packed


def _check(a: ctm.ArrayView, b: ctm.ArrayView) -> None:
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise ctm.LaunchError(f"gemm multiplies (M, K) by (K, N), but `a` is {a.shape} and `b` is {b.shape}")
    if a.dtype is not b.dtype or a.dtype not in (ctm.Float16, ctm.BFloat16):
        raise ctm.LaunchError(
            f"gemm needs both operands in f16 or both in bf16, but `a` is {a.dtype} and `b` is {b.dtype}"
        )


def gemm(a: Any, b: Any, epilogue: Callable[[Any], Any] | None = None, *, out: Any = None, **options: Any) -> Any:
    """`a @ b`, summed in f32. `epilogue` maps each sum before it is rounded to the type of `out`, or else of `a`.

    `options` are those of a launch: `arch`, `backend`, `device`, `stream` and `debug`.
    """
    left, right = ctm.as_array_view(a, "a"), ctm.as_array_view(b, "b")
    _check(left, right)
    shape = (left.shape[0], right.shape[1])
    out = ctm.empty(shape, left.dtype, like=left) if out is None else out
    result = ctm.as_array_view(out, "out")
    if result.shape != shape:
        raise ctm.LaunchError(f"`out` has the shape {result.shape}, but the result has {shape}")
    kernel = gemm_kernel(ctm.target_for(left, right, result, arch=options.get("arch"), device=options.get("device")))
    if not result.size or not left.size:
        elementwise(lambda _: epilogue(ctm.Float32(0)) if epilogue else 0, result, out=result, **options)
        return out

    if result.strides[0] == 1 and result.strides[1] != 1:  # a column-major result is the row-major bᵀ @ aᵀ
        left, right, result = right.permute(1, 0), left.permute(1, 0), result.permute(1, 0)
    left, right = _loadable(left, options), _loadable(right, options)
    whole_rows = result.shape[1] * result.itemsize % _TMA_BYTES == 0
    if _has_tma_rows(result) and whole_rows and not (result.may_overlap(left) or result.may_overlap(right)):
        kernel.launch(left, right, result, epilogue, **options)
    else:
        scratch = _padded_like(result)
        kernel.launch(left, right, scratch, epilogue, **options)
        copy_into(result, scratch.with_layout(result.shape, scratch.strides), options)
    return out
