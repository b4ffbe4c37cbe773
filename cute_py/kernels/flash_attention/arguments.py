"""The arguments that prefill and decode attention have in common."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

import ctm_py as ctm
from cute_py import host

from .problem import MOST_TOKENS
from .softmax import ScoreMod, Scoring

Window = int | tuple[int | None, int | None] | None

HEAD_DIMS = (64, 128)


def tile_head_dim(head_dim: int) -> int:
    """A head is padded with zeros to this, as it is loaded."""
    return next(size for size in HEAD_DIMS if head_dim <= size)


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
) -> tuple[Scoring, tuple[ctm.ArrayView, ...]]:
    """From the arguments of these names, with the views of the inputs."""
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
    return Scoring(factor, reach[0], reach[1], modify, inputs), inputs


def results_of(
    q: ctm.ArrayView, out: ctm.Array | None, lse: ctm.Array | None, return_lse: bool
) -> tuple[ctm.Array | tuple[ctm.Array, ctm.Array], ctm.ArrayView, ctm.ArrayView | None]:
    """What the call returns, and the views of `out` and of `lse` if that is wanted."""
    out, result = host.output(out, "out", q.shape, q, q.dtype)
    if lse is None and not return_lse:
        return out, result, None
    lse, log_sums = host.output(lse, "lse", q.shape[:-1], q, ctm.Float32)
    if log_sums.may_overlap(result):
        raise ctm.LaunchError("`lse` overlaps `out`")
    return (out, lse), result, log_sums
