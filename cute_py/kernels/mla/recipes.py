"""Random inputs and references, for `cute-build`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import ctm_py as ctm
from cute_py.jobs import HostArray, Job, RandomInput, UsageError, wide

from ..decoding.recipes import random_cache
from .call import mla_decode
from .problem import KEY_DIM, VALUE_DIM


def random_latent_cache(
    random: RandomInput, lengths: Sequence[int], page_size: int, dtype: ctm.DTypeLike
) -> tuple[HostArray, HostArray, HostArray]:
    """The cache, the page table and the lengths. Whatever no sequence owns is NaN or -1."""
    cache, _, table, counts = random_cache(random, lengths, page_size, 1, KEY_DIM, dtype)
    return cache[:, :, 0], table, counts


def exact_mla(
    q: HostArray, cache: HostArray, table: HostArray, lengths: HostArray, scale: float = KEY_DIM**-0.5
) -> tuple[HostArray, HostArray]:
    """The result and the log-sum-exp in f64."""
    queries = wide(q if q.ndim == 4 else q[:, None])
    out, lse = np.zeros((*queries.shape[:3], VALUE_DIM)), np.zeros(queries.shape[:3])
    for batch, query in np.ndindex(queries.shape[:2]):
        entries, slots = np.divmod(np.arange(lengths[batch] + query + 1 - queries.shape[1]), cache.shape[1])
        keys = wide(cache[table[batch, entries], slots])
        scores = queries[batch, query] @ keys.T * scale
        lse[batch, query] = np.logaddexp.reduce(scores, axis=1)
        out[batch, query] = np.exp(scores - lse[batch, query, :, None]) @ keys[:, :VALUE_DIM]
    return out.reshape(*q.shape[:-1], VALUE_DIM), lse.reshape(q.shape[:-1])


def mla_decode_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    batch: int = 2,
    queries: int = 1,
    heads: int = 16,
    keys: int = 200,
    page_size: int = 64,
) -> Job:
    """latent attention over a paged cache of 576, for sequences of unequal lengths up to keys"""
    if not page_size:
        raise UsageError("-D page_size must be at least 1.")
    random, lengths = RandomInput(), [keys * (at + 1) // batch for at in range(batch)]
    q, cache = random((batch, queries, heads, KEY_DIM), dtype), random_latent_cache(random, lengths, page_size, dtype)
    return Job.calling(mla_decode, q, *cache).expecting(lambda: exact_mla(q, *cache)[0])
