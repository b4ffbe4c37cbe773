"""`decode_qkv`: the projection to queries, keys and values, with RoPE and the write to the cache as its epilogue."""

from __future__ import annotations

from typing import Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from ..decoding.cache import (
    CacheScales,
    PagedCache,
    ScaleLike,
    cache_views,
    checked_scales,
    fits_cache,
    index_view,
    require_apart,
)
from ..decoding.rotary import query_heads, table_views
from .operands import checked_config, optional_vector, token_view, weight_view
from .product import VECTOR, ProjectionConfig, RowProducts


@ctm.kernel
def qkv_kernel(
    x: cute.Tensor,
    weight: cute.Tensor,
    bias: cute.Tensor | None,
    norm: cute.Tensor | None,
    cos: cute.Tensor,
    sin: cute.Tensor,
    page_table: cute.Tensor,
    positions: cute.Tensor,
    q: cute.TensorMut,
    k_cache: cute.TensorMut,
    v_cache: cute.TensorMut,
    eps: ctm.Float32,
    tokens: ctm.Const[int],
    constant_weights: ctm.Const[bool],
    config: ctm.Const[ProjectionConfig],
    scales: CacheScales | None = None,
) -> None:
    """A CTA takes neighbouring pairs of one head. RoPE's pair i is the elements i and i + head_dim / 2."""
    cache, weight, each = (
        PagedCache(k_cache, v_cache, page_table, scales),
        weight.require_multiple(VECTOR),
        config.rows // 2,
    )
    (_, heads, head_dim), kv_heads = q.shape, k_cache.shape[2]
    all_heads, pairs = ctm.on_host(heads + 2 * kv_heads), ctm.on_host(head_dim // 2)
    ctm.require_tensor(x, shape=(tokens, None))
    ctm.require_tensor(weight, shape=(all_heads * head_dim, x.shape[1]))
    ctm.require_tensor(q, shape=(tokens, None, k_cache.shape[3]))
    ctm.require_tensor(cos, shape=(None, pairs))
    for tensor, shape in ((sin, cos.shape), (page_table, (tokens, None)), (positions, (tokens,))):
        ctm.require_tensor(tensor, shape=shape)
    for vector, length in zip((bias, norm), weight.shape, strict=True):
        if vector is not None:
            ctm.require_tensor(vector, shape=(length,))
    ctm.require(head_dim % config.rows == 0, f"the head size must be a multiple of {config.rows}")
    ctm.require(each * tokens <= config.threads, "a CTA needs a thread for each of its pairs")
    ctm.launch_with(grid=(pairs // each, all_heads))
    first, head = ctm.block.index(0) * each, ctm.block.index(1)
    halves = head * head_dim + first, head * head_dim + first + pairs
    rows = [weight[half + row, :] for half in halves for row in ctm.static_range(each)]
    products = RowProducts(rows, norm, constant_weights, config)

    token, row = divmod(ctm.thread.index(), each)
    position = positions[min(token, tokens - 1)]
    products.multiply(x, tokens)
    if token < tokens:
        assert position < cache.capacity, "a position lies beyond what its row of `page_table` holds"
        assert position < cos.shape[0], "a position lies outside the tables `cos` and `sin`"
        pair = first + row
        a, b = (products.result(part * each + row, token, eps) for part in (0, 1))
        if bias is not None:
            a, b = a + bias[halves[0] + row], b + bias[halves[1] + row]
        c, s = ctm.Float32(1), ctm.Float32(0)
        if position >= 0:
            c, s = (ctm.Float32(table[position, pair]) for table in (cos, sin))
        page, slot = cache.locate(token, position, wanted=(head >= heads) & (position >= 0))
        turned = a * c - b * s, b * c + a * s
        if head < heads:
            q[token, head, pair], q[token, head, pair + pairs] = turned
        elif position >= 0 and head < heads + kv_heads:
            key = k_cache[page, slot, head - heads, :]
            key[pair], key[pair + pairs] = cache.stored(k_cache, head - heads, cute.Fragment(turned))
        elif position >= 0:
            value = v_cache[page, slot, head - heads - kv_heads, :]
            value[pair], value[pair + pairs] = cache.stored(v_cache, head - heads - kv_heads, cute.Fragment((a, b)))


@library.function(writes=["k_cache", "v_cache", "out"], needs=["mma.sync"])
def decode_qkv(
    x: ctm.ArrayT,
    weight: ctm.Array,
    cos: ctm.Array,
    sin: ctm.Array,
    k_cache: ctm.Array,
    v_cache: ctm.Array,
    page_table: ctm.Array,
    positions: ctm.Array,
    *,
    bias: ctm.Array | None = None,
    norm: ctm.Array | None = None,
    eps: float = 1e-6,
    k_scale: ScaleLike = None,
    v_scale: ScaleLike = None,
    constant_weights: bool = False,
    out: ctm.ArrayT | None = None,
    config: ProjectionConfig | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """`decode_linear` and then `rope_and_append` in one kernel, for one token of each of up to 4 sequences.

    The rows of `weight` and `bias` are those of the queries, the keys and the values. `positions` is (batch,). The
    result is the queries, as (batch, heads, head size). `options` are those of a launch.
    """
    source, (keys, values) = token_view(x), cache_views(k_cache, v_cache)
    (tokens, depth), head_dim, weights = source.shape, keys.shape[3], weight_view(weight, "weight", source)
    if not fits_cache(source, keys):
        raise ctm.LaunchError(f"`x` holds {source.dtype.short_name}, but `k_cache` holds {keys.dtype.short_name}")
    if weights.shape[0] % head_dim:
        raise ctm.LaunchError(f"`weight` has {weights.shape[0]} rows, which are not whole heads of {head_dim}")
    heads = query_heads(weights.shape[0] // head_dim, "weight", keys)
    cosines, sines = table_views(cos, sin, head_dim)
    read = {
        "x": source,
        "weight": weights,
        "bias": optional_vector(bias, "bias", weights.shape[0]),
        "norm": optional_vector(norm, "norm", depth),
        "cos": cosines,
        "sin": sines,
        "page_table": index_view(page_table, "page_table", (tokens, None), "batch, pages of a sequence"),
        "positions": index_view(positions, "positions", (tokens,), "batch"),
    }
    config = checked_config(config, depth)
    out, result = host.output(out, "out", (tokens, heads, head_dim), source, source.dtype)
    scales, arrays = checked_scales(keys, k_scale, v_scale)
    require_apart(keys, values, **read, **arrays, out=result)
    with host.written_safely(result, options, apart=(read | arrays).values()) as written:
        constants = tokens, bool(constant_weights), config
        qkv_kernel.launch(*read.values(), written, keys, values, eps, *constants, scales, **options)
    return out
