"""The arguments that prefill and decode attention have in common."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

import ctm_py as ctm
import cute_py as cute
from cute_py import host

from .problem import MOST_TOKENS
from .softmax import ScoreMod, Scoring

Window = int | tuple[int | None, int | None] | None

HEAD_DIMS = (64, 128)
WIDE_HEAD_DIMS = ((192, 128), (256, 256))  # of q and k, and of v
_WIDEST = WIDE_HEAD_DIMS[-1][0]
_HEAD_DIM_UNIT = cute.vector_size(ctm.Float16)


def tile_head_dim(head_dim: int) -> int:
    """A head is padded with zeros to this, as it is loaded."""
    return next(size for size in HEAD_DIMS if head_dim <= size)


def tile_head_dims(head_dim: int, value_dim: int) -> tuple[int, int]:
    """Likewise for prefill, where v has a head size of its own."""
    choices = *((size, size) for size in HEAD_DIMS), *WIDE_HEAD_DIMS
    return next(sizes for sizes in choices if head_dim <= sizes[0] and value_dim <= sizes[1])


def check_operands(
    q: ctm.ArrayView, k: ctm.ArrayView, v: ctm.ArrayView, *, shown: Sequence[tuple[int, ...]] = (), fp8: bool = False
) -> None:
    """`shown` are the shapes that the caller gave, if those are others. With `fp8`, all may be e4m3."""
    of_q, of_k, of_v = shown or (q.shape, k.shape, v.shape)
    for name, view in zip("qkv", (q, k, v), strict=True):
        if len(view.shape) != 4:
            raise ctm.LaunchError(f"`{name}` must be (batch, heads, tokens, head size), but it is {view.shape}")
        if view.dtype not in (ctm.Float16, ctm.BFloat16) and not (fp8 and view.dtype is ctm.Float8E4M3):
            also = ", unless all three hold e4m3" * fp8
            raise ctm.LaunchError(f"`{name}` must hold f16 or bf16, not {view.dtype.short_name}{also}")
        if view.dtype is not q.dtype:
            raise ctm.LaunchError(f"`{name}` holds {view.dtype.short_name}, but `q` holds {q.dtype.short_name}")
        if view.shape[2] > MOST_TOKENS:
            raise ctm.LaunchError(f"`{name}` has {view.shape[2]} tokens, and attention takes up to {MOST_TOKENS}")
    batches, heads, _, head_dim = q.shape
    if v.shape[:3] != k.shape[:3]:
        raise ctm.LaunchError(f"`v` must have the shape of `k`, {of_k}, but for its head size, not {of_v}")
    if (k.shape[0], k.shape[3]) != (batches, head_dim):
        raise ctm.LaunchError(f"the batches and the head sizes must agree, but `q` is {of_q} and `k` is {of_k}")
    if heads and (not k.shape[1] or heads % k.shape[1]):
        raise ctm.LaunchError(f"the heads of `k` must divide those of `q`, but `q` is {of_q} and `k` is {of_k}")
    for name, size in (("q", head_dim), ("v", v.shape[3])):
        if size % _HEAD_DIM_UNIT or not 0 < size <= _WIDEST:
            raise ctm.LaunchError(
                f"the head size of `{name}` must be a multiple of {_HEAD_DIM_UNIT} up to {_WIDEST}, not {size}"
            )


def chosen_mma(target: ctm.Target, mma: str | None) -> cute.MmaKind:
    try:
        return cute.mma_kind(target, mma)
    except ctm.KernelError as error:
        raise ctm.LaunchError(error.cause) from None


def _reach(causal: bool, window: Window) -> tuple[int | None, int | None]:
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


def _unmodified(score: ctm.Scalar, *_: object) -> ctm.Scalar:
    return score


def checked_scoring(
    head_dim: int,
    causal: bool,
    scale: float | None,
    window: Window,
    score_mod: ScoreMod | None,
    score_inputs: Sequence[ctm.Array],
    sinks: ctm.Array | None = None,
    heads: int = 0,
) -> tuple[Scoring, tuple[ctm.ArrayView, ...]]:
    """From the arguments of these names, with the views of the inputs and of the sinks of so many `heads`."""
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
    reach: Any = _reach(causal, window)
    logits: Any = None if sinks is None else host.float_view(sinks, "sinks", (heads,))
    return Scoring(factor, reach[0], reach[1], modify, inputs, logits), inputs if sinks is None else (*inputs, logits)


def view_like(array: ctm.Array, name: str, shape: tuple[int, ...], dtype: ctm.DTypeLike) -> ctm.ArrayView:
    view, wanted = ctm.as_array_view(array, name), ctm.as_dtype(dtype)
    if view.shape != shape or view.dtype is not wanted:
        raise ctm.LaunchError(
            f"`{name}` must be {shape} of {wanted.short_name}, not {view.shape} of {view.dtype.short_name}"
        )
    return view


def checked_learned(learned: Sequence[int], scoring: Scoring, deterministic: bool) -> tuple[int, ...]:
    inputs: Any = scoring.inputs
    is_list = isinstance(learned, tuple | list) and all(type(at) is int and 0 <= at < len(inputs) for at in learned)
    if not is_list or len(set(learned)) < len(learned):
        raise ctm.LaunchError(f"`learned` is a tuple of different positions in `score_inputs`, not {learned!r}")
    for at in learned:
        host.float_view(inputs[at], f"score_inputs[{at}]", inputs[at].shape)
        if deterministic:
            raise ctm.LaunchError(
                f"the gradient of `score_inputs[{at}]` is summed in no fixed order. "
                "Pass `deterministic=False` to allow that, or detach the tensor."
            )
    return tuple(learned)


def new_gradients(
    operands: Sequence[ctm.ArrayView], scoring: Scoring, learned: Sequence[int]
) -> tuple[tuple[Any, ...], list[ctm.ArrayView]]:
    """What a backward returns, for q, k, v, any sinks and the `learned` inputs; and their views."""
    others: Any = [*[scoring.sinks] * (scoring.sinks is not None), *(scoring.inputs[at] for at in learned)]
    made: list[tuple[Any, ctm.ArrayView]] = [host.output(None, "", view.shape, view) for view in (*operands, *others)]
    return tuple(array for array, _ in made), [view for _, view in made]


def fill_for_no_keys(
    out: ctm.ArrayView, lse: ctm.ArrayView | None, scoring: Scoring, options: ctm.LaunchOptions
) -> None:
    """`lse` is (batch, heads, queries)."""
    sinks: Any = scoring.sinks
    host.fill(out, 0.0, options)
    if lse is not None and sinks is not None and lse.size:
        host.copy_into(lse, sinks.with_layout(lse.shape, (0, sinks.strides[0], 0)), options)
    elif lse is not None:
        host.fill(lse, -math.inf, options)


def results_of(
    q: ctm.ArrayView, out: ctm.Array | None, lse: ctm.Array | None, return_lse: bool, value_dim: int | None = None
) -> tuple[ctm.Array | tuple[ctm.Array, ctm.Array], ctm.ArrayView, ctm.ArrayView | None]:
    """What the call returns, and the views of `out` and of `lse` if that is wanted."""
    dtype = ctm.BFloat16 if q.dtype.is_narrow else q.dtype
    out, result = host.output(out, "out", (*q.shape[:-1], value_dim or q.shape[-1]), q, dtype)
    if lse is None and not return_lse:
        return out, result, None
    lse, log_sums = host.output(lse, "lse", q.shape[:-1], q, ctm.Float32)
    if log_sums.may_overlap(result):
        raise ctm.LaunchError("`lse` overlaps `out`")
    return (out, lse), result, log_sums
