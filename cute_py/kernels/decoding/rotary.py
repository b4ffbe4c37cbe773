"""`rope_and_append`: all that comes between a decoder's QKV projection and its attention, in one kernel."""

from __future__ import annotations

import math
from typing import Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from .cache import (
    VECTOR,
    CacheScales,
    PagedCache,
    ScaleLike,
    TensorT,
    cache_views,
    checked_scales,
    fits_cache,
    fitting_types,
    index_view,
    require_apart,
    without_idle_strides,
)

_THREADS = 128
_PAIRS = VECTOR // 2  # of one thread
_MOST_HEAD_DIM = 2 * _PAIRS * ctm.warp.SIZE


@ctm.kernel(block=_THREADS)
def rope_append_kernel(
    cos: cute.Tensor,
    sin: cute.Tensor,
    page_table: cute.Tensor,
    positions: cute.Tensor,
    q_norm: cute.Tensor | None,
    k_norm: cute.Tensor | None,
    qkv: cute.TensorMut,
    k_cache: cute.TensorMut,
    v_cache: cute.TensorMut,
    eps: ctm.Float32,
    head_dim: ctm.Const[int],
    scales: CacheScales | None = None,
) -> None:
    """Neighbouring lanes share one head of one token, and each takes a few of its pairs."""
    cache, (batches, tokens, all_heads, _) = PagedCache(k_cache, v_cache, page_table, scales), qkv.shape
    kv_heads, used = k_cache.shape[2], head_dim // 2 // _PAIRS
    heads, lanes = all_heads - 2 * kv_heads, 1 << (used - 1).bit_length()
    ctm.require(heads >= 0, "`qkv` must have two heads for each of the cache's")
    for written in (qkv, k_cache):
        ctm.require_tensor(written, shape=(None, None, None, head_dim))
    ctm.require_tensor(cos, shape=(None, head_dim // 2))
    for tensor, shape in ((sin, cos.shape), (page_table, (batches, None)), (positions, (batches, tokens))):
        ctm.require_tensor(tensor, shape=shape)
    for norm in (q_norm, k_norm):
        if norm is not None:
            ctm.require_tensor(norm, shape=(head_dim,))
    work = all_heads, tokens, batches
    count = ctm.on_host(math.prod(map(ctm.Int64, work)))
    ctm.launch_with(grid=cute.ceil_div(count * lanes, _THREADS))
    index, lane = divmod(ctm.thread.index_1d(), lanes)
    has_work = (index < count) & (lane < used)
    head, token, batch = cute.idx2crd(min(index, count - 1), work)
    cute.follow_previous_kernel()

    def own_pairs(row: TensorT) -> TensorT:
        return row.local_tile(head_dim, 0).reshape((_PAIRS, used, 2))[:, min(lane, used - 1), :]

    position, mine = positions[batch, token], own_pairs(qkv[batch, token, head, :])
    values = mine.load(has_work).to(ctm.Float32)
    turned = values
    if q_norm is not None and k_norm is not None:
        mean = cute.warp_reduce((values * values).sum(), width=lanes) / head_dim
        gains = cute.where(head < heads, *(own_pairs(norm).load().to(ctm.Float32) for norm in (q_norm, k_norm)))
        turned = values * ctm.math.fast.rsqrt(mean + eps) * gains
    assert position < cache.capacity, "a position lies beyond what its row of `page_table` holds"
    assert position < cos.shape[0], "a position lies outside the tables `cos` and `sin`"
    if has_work & (position >= 0):
        c, s = (table[position, :].local_tile(_PAIRS, lane).load().to(ctm.Float32) for table in (cos, sin))
        page, slot = cache.locate(batch, position, wanted=head >= heads)
        a, b = (turned[None, half].reshape(c.shape) for half in (0, 1))
        turned = cute.Fragment([*(a * c - b * s), *(b * c + a * s)], values.shape)
        if head >= heads + kv_heads:
            kv_head = head - heads - kv_heads
            own_pairs(v_cache[page, slot, kv_head, :]).store(cache.stored(v_cache, kv_head, values))
        else:
            mine.store(turned)
            if head >= heads:
                own_pairs(k_cache[page, slot, head - heads, :]).store(cache.stored(k_cache, head - heads, turned))


def table_views(cos: ctm.Array, sin: ctm.Array, head_dim: int) -> tuple[ctm.ArrayView, ctm.ArrayView]:
    cosines = host.float_view(cos, "cos")
    if len(cosines.shape) != 2 or 2 * cosines.shape[1] != head_dim:
        raise ctm.LaunchError(
            f"`cos` must be (positions, {head_dim // 2}), with a column for each pair of a head, not {cosines.shape}"
        )
    return cosines, host.float_view(sin, "sin", cosines.shape)


def query_heads(all_heads: int, name: str, keys: ctm.ArrayView) -> int:
    """Of so many heads of queries, keys and values."""
    if all_heads <= 2 * keys.shape[2]:
        raise ctm.LaunchError(
            f"`{name}` must have the heads of the queries, and then {keys.shape[2]} of keys and as many of values, "
            f"but it has {all_heads} in all"
        )
    return all_heads - 2 * keys.shape[2]


@library.function(writes=["qkv", "k_cache", "v_cache"])
def rope_and_append(
    qkv: ctm.ArrayT,
    cos: ctm.Array,
    sin: ctm.Array,
    k_cache: ctm.Array,
    v_cache: ctm.Array,
    page_table: ctm.Array,
    positions: ctm.Array,
    *,
    q_norm: ctm.Array | None = None,
    k_norm: ctm.Array | None = None,
    eps: float = 1e-6,
    k_scale: ScaleLike = None,
    v_scale: ScaleLike = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """Applies `rope` to the queries and keys in place, appends the keys and values to the cache, and returns `qkv`.

    `qkv` is (batch, tokens, heads + 2 × KV heads, head size). With `q_norm` and `k_norm`, each query and key first goes
    through `rmsnorm`. A token with a negative position is left alone. The scales are as in `append_to_cache`, and
    `options` are those of a launch.
    """
    source, (keys, values) = ctm.as_array_view(qkv, "qkv"), cache_views(k_cache, v_cache)
    head_dim = keys.shape[3]
    if len(source.shape) != 4 or source.shape[3] != head_dim or not fits_cache(source, keys):
        raise ctm.LaunchError(
            f"`qkv` must be (batch, tokens, heads + 2 × KV heads, {head_dim}) of {fitting_types(keys)} to fit the "
            f"cache, but it is {source.shape} of {source.dtype.short_name}"
        )
    if head_dim > _MOST_HEAD_DIM:
        raise ctm.LaunchError(f"the head size may be up to {_MOST_HEAD_DIM}, not {head_dim}")
    query_heads(source.shape[2], "qkv", keys)
    if (q_norm is None) != (k_norm is None):
        raise ctm.LaunchError("give both `q_norm` and `k_norm`, or neither")
    cosines, sines = table_views(cos, sin, head_dim)
    read = {
        "cos": cosines,
        "sin": sines,
        "page_table": index_view(page_table, "page_table", (source.shape[0], None), "batch, pages of a sequence"),
        "positions": index_view(positions, "positions", source.shape[:2], "batch, tokens"),
        "q_norm": None if q_norm is None else host.float_view(q_norm, "q_norm", (head_dim,)),
        "k_norm": None if k_norm is None else host.float_view(k_norm, "k_norm", (head_dim,)),
    }
    host.output(qkv, "qkv", source.shape, source)
    scales, arrays = checked_scales(keys, k_scale, v_scale)
    require_apart(keys, values, qkv=source, **read, **arrays)
    for name, view in (read | arrays).items():
        if view is not None and source.may_overlap(view):
            raise ctm.LaunchError(f"`{name}` overlaps `qkv`")
    rope_append_kernel.launch(
        *read.values(), without_idle_strides(source), keys, values, eps, head_dim, scales, **options
    )
    return qkv
