"""The recipe of `cute-build attention`, and the plain attention that results are compared with."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import ctm_py as ctm

from .. import kernels
from ..kernels.flash_attention.call import choose_attention
from .jobs import Array, Job, RandomInput, UsageError


def exact_attention(
    q: Array,
    k: Array,
    v: Array,
    behind: int | None = None,
    ahead: int | None = None,
    scale: float | None = None,
    modify: Callable[..., Any] | None = None,
) -> tuple[Array, Array]:
    """The output and the log-sum-exp in f64. `modify` takes arrays of (scores, batches, heads, queries, keys)."""
    k, v = (np.repeat(array.astype(np.float64), q.shape[1] // k.shape[1], axis=1) for array in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    places: list[Any] = list(np.indices(scores.shape, sparse=True))
    scores = modify(scores, *places) if modify else scores
    distance = places[3] - (places[2] + k.shape[2] - q.shape[2])
    hidden = (distance < (-np.inf if behind is None else -behind)) | (distance > (np.inf if ahead is None else ahead))
    scores = np.where(hidden, -np.inf, scores)
    log_sums = np.logaddexp.reduce(scores, axis=3, initial=-np.inf)
    return np.exp(scores - np.where(np.isneginf(log_sums), 0, log_sums)[..., None]) @ v, log_sums


def attention(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    batch: int = 1,
    heads: int = 4,
    kv_heads: int = 2,
    queries: int = 200,
    keys: int = 300,
    head_size: int = 128,
    causal: bool = False,
    window: int = 0,
    lse: bool = False,
    mma: str = "",
    tile: tuple[int, ...] = (),
    stages: int = 0,
) -> Job:
    """out = softmax(q @ k.T / sqrt(head_size)) @ v; mma is wgmma, tcgen05 or mma.sync, and tile is queries x keys"""
    if len(tile) not in (0, 2):
        raise UsageError("-D tile has two extents, as 128x128.")
    given: dict[str, Any] = {"tile": tile, "stages": stages}
    default = choose_attention(target, head_size, mma or None)[1]
    config = dataclasses.replace(default, **{name: value for name, value in given.items() if value})
    random = RandomInput()
    q = random((batch, heads, queries, head_size), dtype)
    k, v = (random((batch, kv_heads, keys, head_size), dtype) for _ in "kv")
    call = functools.partial(
        kernels.attention, q, k, v, causal, window=window or None, return_lse=lse, mma=mma or None, config=config
    )
    reach = window - 1 if window else None
    return Job("attention", call, lambda: exact_attention(q, k, v, reach, 0 if causal else reach)[: 1 + lse], 8)
