"""`decode_attention`: checks the operands, chooses the number of splits, and launches the kernels."""

from __future__ import annotations

import math
import numbers
from typing import Any, Unpack

import ctm_py as ctm
from cute_py import ceil_div, host, library

from ..flash_attention.arguments import HEAD_DIMS, checked_scoring, results_of, tile_head_dim
from ..flash_attention.softmax import ScoreMod
from .cache import cache_views, index_view, without_idle_strides
from .kernel import ROWS, STATE, DecodeConfig, decode_kernel, merge_kernel

_RESIDENT_WARPS = 4  # of each SM, which fill its shared memory
_WARPS_IN_ONE_ROUND = 3  # of each SM: between a model's other kernels, a round that needs every place is slower
_ROUNDS = 3  # of resident warps, so that unequal lengths even out
_CHEAP_SPLITS, _MOST_SPLITS = 64, 128
_INVARIANT_SPLIT_KEYS = 256  # at least, since a large batch gets as many splits as a small one
_LARGE_SHARED_BYTES = 128 << 10


def choose_splits(teams: int, keys: int, sms: int, config: DecodeConfig) -> int:
    """For so many warps per split, and sequences of up to so many keys."""
    teams = max(teams, 1)
    wanted = _ROUNDS * _RESIDENT_WARPS * sms // teams
    if wanted > _CHEAP_SPLITS:  # the merge would cost more than further rounds gain
        wanted = _WARPS_IN_ONE_ROUND * sms // teams
    return max(min(wanted, ceil_div(keys, config.keys * config.fewest_tiles), _MOST_SPLITS), 1)


def _invariant_splits(keys: int, config: DecodeConfig) -> int:
    """Any count that is returned cuts a sequence of up to so many keys as `_CHEAP_SPLITS` does."""
    tiles = ceil_div(keys, config.keys) + 1  # a window may start within a tile
    return min(max(ceil_div(tiles, config.fewest_tiles), 2), _CHEAP_SPLITS)  # one split would skip the merge's rounding


def _check_query(q: ctm.ArrayView, keys: ctm.ArrayView) -> None:
    def shapes() -> str:
        return f"`q` is {q.shape} and `k_cache` is {keys.shape}"

    if len(q.shape) != 3:
        raise ctm.LaunchError(f"`q` must be (batch, heads, head size), but it is {q.shape}")
    if q.dtype is not keys.dtype:
        raise ctm.LaunchError(f"`q` holds {q.dtype.short_name}, but `k_cache` holds {keys.dtype.short_name}")
    if q.shape[2] != keys.shape[3] or q.shape[2] > HEAD_DIMS[-1]:
        raise ctm.LaunchError(f"the head sizes must agree and be at most {HEAD_DIMS[-1]}, but {shapes()}")
    if q.shape[1] % keys.shape[2]:
        raise ctm.LaunchError(f"the heads of `k_cache`, its axis 2, must divide those of `q`, but {shapes()}")


def _grouped(view: ctm.ArrayView, axis: int, kv_heads: int) -> ctm.ArrayView:
    """With the axis of the heads as (KV heads, group)."""
    shape, strides, group = list(view.shape), list(view.strides), view.shape[axis] // kv_heads
    shape[axis : axis + 1] = kv_heads, group
    strides.insert(axis, strides[axis] * group)
    return without_idle_strides(view.with_layout(tuple(shape), tuple(strides)))


@library.function(writes=["out", "lse"], needs=["mma.sync"])
def decode_attention(
    q: ctm.Array,
    k_cache: ctm.Array,
    v_cache: ctm.Array,
    page_table: ctm.Array,
    lengths: ctm.Array,
    *,
    scale: float | None = None,
    window: int | None = None,
    score_mod: ScoreMod | None = None,
    score_inputs: tuple[ctm.Array, ...] = (),
    return_lse: bool = False,
    out: ctm.Array | None = None,
    lse: ctm.Array | None = None,
    splits: int | None = None,
    config: DecodeConfig | None = None,
    batch_invariant: bool = False,
    **options: Unpack[ctm.LaunchOptions],
) -> Any:
    """Attention of one query per sequence and head, `q` of (batch, heads, head size), over a paged cache.

    The caches are (pages, page size, KV heads, head size). Sequence b has `lengths[b]` keys, in the pages that
    `page_table[b]` lists, and one with none gives zeros. `scale`, `window`, `score_mod` and the log-sum-exp are as in
    `attention`. Up to `splits` warps share a sequence's keys. With `batch_invariant`, a sequence's bits do not depend
    on the rest of the batch or on the table's width. `options` are those of a launch.
    """
    query, (keys, values) = ctm.as_array_view(q, "q"), cache_views(k_cache, v_cache)
    _check_query(query, keys)
    (batches, heads, head_dim), (_, page_size, kv_heads, _) = query.shape, keys.shape
    table = index_view(page_table, "page_table", (batches, None), "batch, pages of a sequence")
    counts = index_view(lengths, "lengths", (batches,), "batch")
    scoring, inputs = checked_scoring(head_dim, False, scale, window, score_mod, score_inputs)
    if splits is not None and not (isinstance(splits, numbers.Integral) and 1 <= splits <= _MOST_SPLITS):
        raise ctm.LaunchError(f"`splits` is a whole number from 1 to {_MOST_SPLITS}, not {splits!r}")
    if not isinstance(config, DecodeConfig | None):
        raise ctm.LaunchError(f"`config` must be a {__package__}.DecodeConfig, not {config!r}")
    returned, result, log_sums = results_of(query, out, lse, return_lse)
    host.require_one_device(
        q=query, k_cache=keys, v_cache=values, page_table=table, lengths=counts, out=result, lse=log_sums
    )
    target, sms = ctm.placement(query, **options)
    library.require_target(decode_attention, target)

    if config is None:
        tile = 32 if target.max_shared_bytes > _LARGE_SHARED_BYTES else 16
        config = (
            DecodeConfig(tile, fewest_tiles=_INVARIANT_SPLIT_KEYS // tile) if batch_invariant else DecodeConfig(tile)
        )
    teams, capacity = batches * kv_heads * ceil_div(heads // kv_heads, ROWS), table.shape[1] * page_size
    visible = capacity if scoring.behind is None else min(capacity, int(scoring.behind) + 1)
    if splits is None:
        splits = _invariant_splits(visible, config) if batch_invariant else choose_splits(teams, visible, sms, config)
    else:
        splits = int(splits)
    tile_size, read = tile_head_dim(head_dim), [query, keys, values, table, counts, *inputs]
    with (
        host.written_safely(result, options, apart=read) as written,
        host.written_safely(log_sums, options, apart=read) as written_lse,
    ):
        finals = written, written_lse
        if splits == 1:
            parts = [view and view.broadcast_to((1, *view.shape)) for view in finals]
        else:
            shapes = (splits, batches, heads, head_dim), (splits, batches, heads, STATE)
            parts = [host.scratch(shape, ctm.Float32, like=query) for shape in shapes]
        decode_kernel.launch(
            _grouped(query, 1, kv_heads),
            *(keys, values, table, counts),
            *(view and _grouped(view, 2, kv_heads) for view in parts),
            scoring,
            head_dim=tile_size,
            page_multiple=math.gcd(page_size, 16),
            config=config,
            **options,
        )
        if splits > 1:
            merge_kernel.launch(*parts, counts, *finals, scoring, tile_size, config, **options)
    return returned
