"""`attention`: checks the operands, brings them into a form that the kernels take, and launches the target's."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

import ctm_py as ctm
import cute_py as cute

from ..pointwise.call import copy_into, elementwise
from ..pointwise.staging import has_tma_rows, loadable, with_tidy_strides
from .mma_sync import mma_sync_attention
from .problem import MOST_TOKENS, AttentionConfig
from .softmax import Scoring
from .tcgen05 import blackwell_attention
from .wgmma import hopper_attention

HEAD_DIMS = (64, 128)  # a head size is padded with zeros to the next of these, as it is loaded
_HEAD_DIM_UNIT = cute.vector_size(ctm.Float16)


_KERNELS: dict[cute.MmaKind, tuple[ctm.Kernel, tuple[AttentionConfig, AttentionConfig]]] = {
    # With the default configuration for each of `HEAD_DIMS`.
    "wgmma": (hopper_attention, (AttentionConfig((128, 128), stages=4), AttentionConfig((128, 96)))),
    "tcgen05": (blackwell_attention, (AttentionConfig((256, 64), stages=4),) * 2),
    "mma.sync": (mma_sync_attention, (AttentionConfig((64, 64)),) * 2),
}


def choose_attention(
    target: ctm.Target, head_dim: int, mma: str | None = None
) -> tuple[ctm.Kernel, AttentionConfig, int]:
    """The kernel, its default configuration and its tiles' head size."""
    if not target.supports("mma.sync"):
        raise ctm.KernelError(f"there is no attention for {target}", remedy="Build it for sm_80 or newer.")
    try:
        kernel, configs = _KERNELS[cute.mma_kind(target, mma)]
    except ctm.KernelError as error:
        raise ctm.LaunchError(error.cause) from None
    index = int(head_dim > HEAD_DIMS[0])
    return kernel, configs[index], HEAD_DIMS[index]


def _check_operands(q: ctm.ArrayView, k: ctm.ArrayView, v: ctm.ArrayView) -> None:
    for name, view in zip("qkv", (q, k, v), strict=True):
        if len(view.shape) != 4:
            raise ctm.LaunchError(f"`{name}` must be (batch, heads, tokens, head size), but it is {view.shape}")
        if view.dtype not in (ctm.Float16, ctm.BFloat16):
            raise ctm.LaunchError(f"`{name}` must hold f16 or bf16, not {view.dtype.short_name}")
        if view.dtype is not q.dtype:
            raise ctm.LaunchError(f"`{name}` holds {view.dtype.short_name}, but `q` holds {q.dtype.short_name}")
        if view.shape[2] > MOST_TOKENS:
            raise ctm.LaunchError(f"`{name}` has {view.shape[2]} tokens, and attention takes up to {MOST_TOKENS}")
    (batches, heads, _, head_dim), shapes = q.shape, f"`q` is {q.shape} and `k` is {k.shape}"
    if v.shape != k.shape:
        raise ctm.LaunchError(f"`v` must have the shape of `k`, {k.shape}, not {v.shape}")
    if (k.shape[0], k.shape[3]) != (batches, head_dim):
        raise ctm.LaunchError(f"the batches and the head sizes must agree, but {shapes}")
    if heads and (not k.shape[1] or heads % k.shape[1]):
        raise ctm.LaunchError(f"the heads of `k` must divide those of `q`, but {shapes}")
    if head_dim % _HEAD_DIM_UNIT or not 0 < head_dim <= HEAD_DIMS[-1]:
        raise ctm.LaunchError(f"the head size of `q` must be a multiple of {_HEAD_DIM_UNIT} up to 128, not {head_dim}")


def _reach(causal: bool, window: Any) -> tuple[Any, Any]:
    """How far behind and ahead of its position a query sees."""
    sides: Any = (None, None) if window is None else window
    if isinstance(window, int | np.integer):
        sides = (window - 1,) * 2
    is_pair = isinstance(sides, tuple | list) and len(sides) == 2 and not isinstance(window, bool)
    if not is_pair or not all(side is None or (isinstance(side, int | np.integer) and side >= 0) for side in sides):
        raise ctm.LaunchError(
            f"`window` is a positive number of keys, or (behind, ahead) with each 0 or more or None, not {window!r}"
        )
    behind, ahead = (None if side is None else min(int(side), MOST_TOKENS) for side in sides)
    return behind, 0 if causal else ahead


def _unmodified(score: Any, *_: Any) -> Any:
    return score


def checked_scoring(head_dim: int, causal: Any, scale: Any, window: Any, score_mod: Any, score_inputs: Any) -> Scoring:
    """From the arguments of these names."""
    if causal not in (False, True):
        raise ctm.LaunchError(f"`causal` is True or False, not {causal!r}")
    scale = head_dim**-0.5 if scale is None else scale
    if not isinstance(scale, numbers.Real) or not abs(float(scale)) <= float(np.finfo(np.float32).max):
        raise ctm.LaunchError(f"`scale` must be a number that is finite in f32, not {scale!r}")
    if not isinstance(score_inputs, tuple | list):
        raise ctm.LaunchError("`score_inputs` must be a tuple of tensors")
    if not callable(score_mod) and (score_mod is not None or score_inputs):
        raise ctm.LaunchError("`score_mod` must be a function of (score, batch, head, query, key, *score_inputs)")
    inputs: Any = tuple(ctm.as_array_view(item, f"score_inputs[{at}]") for at, item in enumerate(score_inputs))
    factor: Any = float(scale)
    # Otherwise the largest score is found before scaling, which needs a positive normal f32 in base 2 too.
    modify = _unmodified if score_mod is None and not 1e-37 <= factor < 1e38 else score_mod
    return Scoring(factor, *_reach(causal, window), modify, inputs)


def _result(name: str, given: Any, shape: tuple[int, ...], dtype: Any) -> ctm.ArrayView:
    view = ctm.as_array_view(given, name)
    if (view.shape, view.dtype) != (shape, dtype):
        wanted, found = f"{shape} of {dtype.short_name}", f"{view.shape} of {view.dtype.short_name}"
        raise ctm.LaunchError(f"`{name}` must be {wanted}, but it is {found}")
    if not view.writable or view.overlaps_itself():
        raise ctm.LaunchError(f"`{name}` must be writable, with a place of its own for each element")
    return view


@ctm.replayed
def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    score_mod: Callable[..., Any] | None = None,
    score_inputs: tuple[Any, ...] = (),
    return_lse: bool = False,
    out: Any = None,
    lse: Any = None,
    mma: str | None = None,
    config: AttentionConfig | None = None,
    **options: Any,
) -> Any:
    """`softmax(scale * q @ kᵀ) @ v` on (batch, heads, tokens, head size), where k and v may have fewer heads.

    The last query has the position of the last key. `causal` hides later keys, and `window` those that are so many
    positions away or more. A query that sees no key gives zeros. Each scaled score goes through
    `score_mod(score, batch, head, query, key, *score_inputs)`. With `return_lse`, or an `lse` to write to, the result
    is (out, each query's log-sum-exp). `mma` picks the kernel: "wgmma", "tcgen05" or "mma.sync". `options` are those
    of a launch: `arch`, `backend`, `device`, `stream` and `debug`.
    """
    operands = [ctm.as_array_view(tensor, name) for name, tensor in zip("qkv", (q, k, v), strict=True)]
    _check_operands(*operands)
    shape, dtype = operands[0].shape, operands[0].dtype
    scoring = checked_scoring(shape[3], causal, scale, window, score_mod, score_inputs)
    out = ctm.empty(shape, dtype, like=operands[0]) if out is None else out
    lse = ctm.empty(shape[:3], ctm.Float32, like=operands[0]) if lse is None and return_lse else lse
    results = [_result("out", out, shape, dtype)]
    if lse is not None:
        results.append(_result("lse", lse, shape[:3], ctm.Float32))
        if results[1].may_overlap(results[0]):
            raise ctm.LaunchError("`lse` overlaps `out`")
    target, _ = ctm.placement(*operands, *results, *scoring.inputs, **options)
    kernel, default, head_dim = choose_attention(target, shape[3], mma)

    if not results[0].size or not operands[1].size:
        for result, constant in zip(results, (lambda _: 0.0, lambda _: -math.inf), strict=False):
            elementwise(constant, result, out=result, **options)
    else:
        operands = [loadable(view, options, rows_only=True) for view in operands]
        read: list[Any] = [*operands, *scoring.inputs]
        direct = [not any(map(result.may_overlap, read)) for result in results]
        direct[0] &= has_tma_rows(with_tidy_strides(results[0]))
        written = [
            result if fits else ctm.as_array_view(ctm.empty(result.shape, result.dtype, like=result))
            for result, fits in zip(results, direct, strict=True)
        ]
        tidy = with_tidy_strides(written[0])
        kernel.launch(*operands, tidy, scoring, *written[1:], head_dim=head_dim, config=config or default, **options)
        for result, scratch in zip(results, written, strict=True):
            if scratch is not result:
                copy_into(result, scratch, options)
    return out if lse is None else (out, lse)
