"""Random inputs and references, for `cute-build`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import ctm_py as ctm
from cute_py.jobs import HostArray, Job, RandomInput, configured, wide

from .call import attention, choose_attention


def exact_attention(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    behind: int | None = None,
    ahead: int | None = None,
    scale: float | None = None,
    modify: Callable[..., HostArray] | None = None,
) -> tuple[HostArray, HostArray]:
    """The output and the log-sum-exp in f64. `modify` takes arrays of (scores, batches, heads, queries, keys)."""
    k, v = (np.repeat(wide(array), q.shape[1] // k.shape[1], axis=1) for array in (k, v))
    scores = wide(q) @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    places = np.indices(scores.shape, sparse=True)
    scores = modify(scores, *places) if modify else scores
    distance = places[3] - (places[2] + k.shape[2] - q.shape[2])
    hidden = (distance < (-np.inf if behind is None else -behind)) | (distance > (np.inf if ahead is None else ahead))
    scores = np.where(hidden, -np.inf, scores)
    log_sums = np.logaddexp.reduce(scores, axis=3, initial=-np.inf)
    return np.exp(scores - np.where(np.isneginf(log_sums), 0, log_sums)[..., None]) @ v, log_sums


def attention_recipe(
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
    config = configured(choose_attention(target, head_size, mma or None)[1], tile=tile, stages=stages)
    random = RandomInput()
    q = random((batch, heads, queries, head_size), dtype)
    k, v = (random((batch, kv_heads, keys, head_size), dtype) for _ in "kv")
    job = Job.calling(attention, q, k, v, causal, window=window or None, return_lse=lse, mma=mma or None, config=config)
    reach = window - 1 if window else None
    return job.expecting(lambda: exact_attention(q, k, v, reach, 0 if causal else reach)[: 1 + lse], roundings=8)
