"""Random inputs and references, for `cute-build`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np

import ctm_py as ctm
from cute_py import ceil_div
from cute_py.jobs import HostArray, Job, RandomInput, UsageError, aligned, wide

from .cache import append_to_cache
from .call import decode_attention
from .kernel import DecodeConfig
from .rotary import rope_and_append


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


def exact_attention(
    q: HostArray, k: HostArray, v: HostArray, modify: Callable[..., HostArray] | None, sinks: HostArray | None
) -> tuple[HostArray, HostArray]:
    """Of one sequence, causal and in f64. All three are (tokens, heads, head size), and `lse` has no head size."""
    out, lse = np.zeros(q.shape), np.zeros(q.shape[:2])
    k, v = (wide(own).repeat(q.shape[1] // own.shape[1], axis=1) for own in (k, v))
    for at, query in enumerate(wide(q)):
        seen = max(len(k) - len(q) + at + 1, 0)
        scores = np.einsum("hd,khd->hk", query, k[:seen]) * q.shape[2] ** -0.5
        scores = modify(scores) if modify else scores
        lse[at] = np.logaddexp(np.logaddexp.reduce(scores, axis=1), -np.inf if sinks is None else wide(sinks))
        out[at] = np.einsum("hk,khd->hd", np.exp(scores - lse[at, :, None]), v[:seen])
    return out, lse


def gathered(cache: HostArray, pages: HostArray, length: int) -> HostArray:
    """One sequence's keys or values."""
    entries, slots = np.divmod(np.arange(length), cache.shape[1])
    own: HostArray = cache[pages[entries], slots]
    return own


def exact_decode(
    q: HostArray,
    k_cache: HostArray,
    v_cache: HostArray,
    table: HostArray,
    lengths: HostArray,
    modify: Callable[..., HostArray] | None = None,
    sinks: HostArray | None = None,
) -> tuple[HostArray, HostArray]:
    """The result and the log-sum-exp in f64. `modify` takes one query's scaled scores, as (heads, keys it sees)."""
    out, lse = np.zeros(q.shape), np.zeros(q.shape[:-1])
    for batch, length in enumerate(lengths):
        k, v = (gathered(cache, table[batch], length) for cache in (k_cache, v_cache))
        out[batch], lse[batch] = exact_attention(q[batch] if q.ndim == 4 else q[batch, None], k, v, modify, sinks)
    return out, lse


def decode_attention_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    batch: int = 3,
    queries: int = 1,
    heads: int = 8,
    kv_heads: int = 2,
    head_size: int = 128,
    keys: int = 150,
    page_size: int = 16,
    splits: int = 3,
    fp8: bool = False,
    even: bool = False,
) -> Job:
    """a few queries over a paged cache, for sequences of unequal lengths up to keys; splits=1 needs no merge"""
    if not page_size or not kv_heads:
        raise UsageError("-D page_size and -D kv_heads must be at least 1.")
    random, lengths = RandomInput(), [keys * (at + 1) // batch for at in range(batch)]
    q = random((batch, *[queries] * (queries != 1), heads, head_size), dtype)
    cache = random_cache(random, lengths, page_size, kv_heads, head_size, ctm.Float8E4M3 if fp8 else dtype)
    division = {"config": DecodeConfig(even=True)} if even else {"splits": splits}
    return Job.calling(decode_attention, q, *cache, **division).expecting(lambda: exact_decode(q, *cache)[0])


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


def exact_rmsnorm(x: HostArray, gains: HostArray | None, eps: float = 1e-6) -> HostArray:
    """With no gains there is no norm."""
    x = wide(x)
    return x if gains is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * wide(gains)


def exact_rope_and_append(
    qkv: HostArray,
    cos: HostArray,
    sin: HostArray,
    k_cache: HostArray,
    v_cache: HostArray,
    table: HostArray,
    positions: HostArray,
    norms: Sequence[HostArray | None] = (None, None),
) -> list[HostArray]:
    """`qkv` and the two caches after the call, in f64."""
    qkv, k_cache, v_cache = map(wide, (qkv, k_cache, v_cache))
    kv_heads = k_cache.shape[2]
    for (batch, token), position in np.ndenumerate(positions):
        if position >= 0:
            q, k, v = np.split(qkv[batch, token], [-2 * kv_heads, -kv_heads])
            c, s = wide(cos[position]), wide(sin[position])
            for heads, gains in zip((q, k), norms, strict=True):
                a, b = np.split(exact_rmsnorm(heads, gains), 2, axis=-1)
                heads[:] = np.hstack([a * c - b * s, b * c + a * s])
            entry, slot = divmod(position, k_cache.shape[1])
            k_cache[table[batch, entry], slot], v_cache[table[batch, entry], slot] = k, v
    return [qkv, k_cache, v_cache]


def random_tables(random: RandomInput, positions: int, head_size: int) -> tuple[HostArray, HostArray]:
    """Cosines and sines."""
    angles = random((positions, head_size // 2), "f32")
    return aligned(np.cos(angles)), aligned(np.sin(angles))


def rope_and_append_recipe(
    target: ctm.Target,
    *,
    dtype: str = "bf16",
    batch: int = 2,
    tokens: int = 5,
    heads: int = 4,
    kv_heads: int = 2,
    head_size: int = 128,
    page_size: int = 4,
    norm: bool = True,
) -> Job:
    """RMSNorm and RoPE on the queries and keys of a QKV projection, and the write to a paged cache"""
    if not page_size:
        raise UsageError("-D page_size must be at least 1.")
    random, positions = RandomInput(), aligned(np.tile(np.arange(tokens, dtype=np.int32), (batch, 1)))
    qkv = random((batch, tokens, heads + 2 * kv_heads, head_size), dtype)
    tables = random_tables(random, tokens, head_size)
    paged = random_cache(random, [tokens] * batch, page_size, kv_heads, head_size, dtype)[:3]
    q_norm, k_norm = (random(head_size, dtype) if norm else None for _ in "qk")
    expected = exact_rope_and_append(qkv, *tables, *paged, positions, (q_norm, k_norm))

    def call(**options: Unpack[ctm.LaunchOptions]) -> list[HostArray]:
        turned = rope_and_append(aligned(qkv), *tables, *paged, positions, q_norm=q_norm, k_norm=k_norm, **options)
        return [turned, *paged[:2]]

    return Job("rope_and_append", call).expecting(lambda: expected)
