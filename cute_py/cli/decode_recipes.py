"""Decode attention as a job, with the random paged cache and the reference that it needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ctm_py as ctm
from cute_py import ceil_div

from .. import kernels
from .jobs import Array, Job, RandomInput, UsageError, aligned_zeros


def random_cache(
    random: RandomInput, lengths: Sequence[int], page_size: int, kv_heads: int, head_size: int, dtype: Any
) -> tuple[Array, Array, Array, Array]:
    """K, V, the page table and the lengths. Pages are shuffled, and whatever no sequence owns is NaN or -1."""
    needs = [ceil_div(length, page_size) for length in lengths]
    k_cache, v_cache = caches = random((2, sum(needs) + 1, page_size, kv_heads, head_size), dtype)
    table, counts = (
        aligned_zeros((len(lengths), max(needs, default=0) + 1), np.int32),
        aligned_zeros(len(needs), np.int32),
    )
    table[...], counts[...] = -1, lengths
    free, owned = iter(np.random.default_rng(0).permutation(len(k_cache))), np.zeros(k_cache.shape[:2], bool)
    for row, need, length in zip(table, needs, lengths, strict=True):
        row[:need] = [next(free) for _ in range(need)]
        entries, slots = np.divmod(np.arange(length), page_size)
        owned[row[entries], slots] = True
    caches[:, ~owned] = np.nan
    return k_cache, v_cache, table, counts


def exact_decode(
    q: Array, k_cache: Array, v_cache: Array, table: Array, lengths: Array, modify: Callable[..., Any] | None = None
) -> tuple[Array, Array]:
    """The result and the log-sum-exp in f64. `modify` takes one sequence's scaled scores, as (heads, keys)."""
    out, lse = np.zeros(q.shape), np.zeros(q.shape[:2])
    for batch, length in enumerate(lengths):
        entries, slots = np.divmod(np.arange(length), k_cache.shape[1])
        k, v = (
            cache[table[batch, entries], slots].astype(np.float64).repeat(q.shape[1] // cache.shape[2], axis=1)
            for cache in (k_cache, v_cache)
        )
        scores = np.einsum("hd,khd->hk", q[batch].astype(np.float64), k) * q.shape[2] ** -0.5
        scores = modify(scores) if modify else scores
        lse[batch] = np.logaddexp.reduce(scores, axis=1)
        out[batch] = np.einsum("hk,khd->hd", np.exp(scores - lse[batch, :, None]), v)
    return out, lse


def decode_attention(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    batch: int = 3,
    heads: int = 8,
    kv_heads: int = 2,
    head_size: int = 128,
    keys: int = 150,
    page_size: int = 16,
    splits: int = 3,
) -> Job:
    """one query per head over a paged cache, for sequences of unequal lengths up to keys; splits=1 needs no merge"""
    if not page_size or not kv_heads:
        raise UsageError("-D page_size and -D kv_heads must be at least 1.")
    random, lengths = RandomInput(), [keys * (at + 1) // batch for at in range(batch)]
    q, cache = (
        random((batch, heads, head_size), dtype),
        random_cache(random, lengths, page_size, kv_heads, head_size, dtype),
    )
    call = functools.partial(kernels.decode_attention, q, *cache, splits=splits)
    return Job("decode_attention", call, lambda: exact_decode(q, *cache)[0])
