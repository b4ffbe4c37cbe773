"""Random inputs and references, for `cute-build`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import ctm_py as ctm
from cute_py.jobs import HostArray, Job, RandomInput, UsageError, aligned

from ..decoding.recipes import exact_attention, gathered, random_cache
from .call import prefill_attention


def exact_prefill(
    q: HostArray,
    k_cache: HostArray,
    v_cache: HostArray,
    table: HostArray,
    offsets: HostArray,
    lengths: HostArray,
    modify: Callable[..., HostArray] | None = None,
    sinks: HostArray | None = None,
) -> tuple[HostArray, HostArray]:
    """The causal result and the log-sum-exp in f64. `modify` takes one query's scaled scores, as (heads, keys)."""
    out, lse = np.zeros(q.shape), np.zeros(q.shape[:2])
    for number, (start, stop) in enumerate(zip(offsets, [*offsets[1:], len(q)], strict=True)):
        pages, length = (table[number], lengths[number]) if number < len(lengths) else (lengths[:0], 0)
        k, v = (gathered(cache, pages, length) for cache in (k_cache, v_cache))
        out[start:stop], lse[start:stop] = exact_attention(q[start:stop], k, v, modify, sinks)
    return out, lse.T


def prefill_attention_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    batch: int = 2,
    queries: int = 20,
    keys: int = 150,
    heads: int = 2,
    kv_heads: int = 1,
    head_size: int = 128,
    page_size: int = 16,
    fp8: bool = False,
) -> Job:
    """a chunk of queries for each sequence over a paged cache, for sequences of unequal lengths up to keys"""
    if not page_size or not kv_heads:
        raise UsageError("-D page_size and -D kv_heads must be at least 1.")
    random, lengths = RandomInput(), [keys * (at + 1) // batch for at in range(batch)]
    *paged, counts = random_cache(random, lengths, page_size, kv_heads, head_size, ctm.Float8E4M3 if fp8 else dtype)
    offsets = aligned(np.arange(batch + 1, dtype=np.int32) * queries)
    arguments = random((batch * queries, heads, head_size), dtype), paged[0], paged[1], paged[2], offsets, counts
    return Job.calling(prefill_attention, *arguments).expecting(lambda: exact_prefill(*arguments)[0])
