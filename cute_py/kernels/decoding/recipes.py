"""Random inputs and references, for `cute-build`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

import ctm_py as ctm
from cute_py import ceil_div
from cute_py.jobs import HostArray, Job, RandomInput, UsageError, aligned, wide

from .cache import append_to_cache
from .call import decode_attention


def random_cache(
    random: RandomInput, lengths: Sequence[int], page_size: int, kv_heads: int, head_size: int, dtype: ctm.DTypeLike
) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """K, V, the page table and the lengths. Pages are shuffled, and whatever no sequence owns is NaN or -1."""
    needs = [ceil_div(length, page_size) for length in lengths]
    k_cache, v_cache = caches = random((2, sum(needs) + 1, page_size, kv_heads, head_size), dtype)
    table = aligned(np.full((len(lengths), max(needs, default=0) + 1), -1, np.int32))
    free, owned = iter(np.random.default_rng(0).permutation(len(k_cache))), np.zeros(k_cache.shape[:2], bool)
    for row, need, length in zip(table, needs, lengths, strict=True):
        row[:need] = [next(free) for _ in range(need)]
        entries, slots = np.divmod(np.arange(length), page_size)
        owned[row[entries], slots] = True
    caches[:, ~owned] = np.nan
    return k_cache, v_cache, table, aligned(np.array(lengths, np.int32))


def exact_decode(
    q: HostArray,
    k_cache: HostArray,
    v_cache: HostArray,
    table: HostArray,
    lengths: HostArray,
    modify: Callable[..., HostArray] | None = None,
) -> tuple[HostArray, HostArray]:
    """The result and the log-sum-exp in f64. `modify` takes one sequence's scaled scores, as (heads, keys)."""
    out, lse = np.zeros(q.shape), np.zeros(q.shape[:2])
    for batch, length in enumerate(lengths):
        entries, slots = np.divmod(np.arange(length), k_cache.shape[1])
        k, v = (
            wide(cache[table[batch, entries], slots]).repeat(q.shape[1] // cache.shape[2], axis=1)
            for cache in (k_cache, v_cache)
        )
        scores = np.einsum("hd,khd->hk", wide(q[batch]), k) * q.shape[2] ** -0.5
        scores = modify(scores) if modify else scores
        lse[batch] = np.logaddexp.reduce(scores, axis=1)
        out[batch] = np.einsum("hk,khd->hd", np.exp(scores - lse[batch, :, None]), v)
    return out, lse


def decode_attention_recipe(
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
    q = random((batch, heads, head_size), dtype)
    cache = random_cache(random, lengths, page_size, kv_heads, head_size, dtype)
    return Job.calling(decode_attention, q, *cache, splits=splits).expecting(lambda: exact_decode(q, *cache)[0])


def append_to_cache_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    batch: int = 3,
    tokens: int = 20,
    kv_heads: int = 2,
    head_size: int = 128,
    page_size: int = 16,
) -> Job:
    """writes the first tokens of each sequence into a paged cache"""
    if not page_size:
        raise UsageError("-D page_size must be at least 1.")
    random, positions = RandomInput(), aligned(np.tile(np.arange(tokens, dtype=np.int32), (batch, 1)))
    new = random((2, batch, tokens, kv_heads, head_size), dtype)
    *caches, table, _ = random_cache(random, [tokens] * batch, page_size, kv_heads, head_size, dtype)
    expected = np.stack(caches)
    expected[:, np.take_along_axis(table, positions // page_size, 1), positions % page_size] = new
    return Job.calling(append_to_cache, *new, *caches, table, positions).expecting(lambda: [*expected], roundings=0)
