"""Decode attention's kernel. A CTA is one warp, with one split of a sequence or a stretch of an even division."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import ctm_py as ctm
import cute_py as cute

from ..flash_attention.problem import MOST_TOKENS
from ..flash_attention.softmax import Scoring
from .cache import BAD_LENGTH, VECTOR, CacheScales, PagedCache
from .division import EvenDivision
from .parts import STATE, Parts
from .splits import Splits, seen_tiles
from .warp import ROWS, WarpAttention

_GAP = 1  # starting a sequence takes about as long as a tile


@dataclass(frozen=True)
class DecodeConfig:
    """A warp has `stages` tiles of `keys` keys in shared memory. No split is planned with fewer than `fewest_tiles`.

    With `even`, the batch's keys are divided evenly among `warps` warps of each SM. None leaves either to the call.
    """

    keys: int = 16
    stages: int = 3
    fewest_tiles: int = 2
    even: bool | None = field(default=None, metadata={"added_later": True})
    warps: int | None = field(default=None, metadata={"added_later": True})

    def __post_init__(self) -> None:
        if self.keys not in (16, 32, 64) or self.stages < 2 or self.fewest_tiles < 1:
            raise ctm.LaunchError(f"decode needs 16, 32 or 64 keys, 2 or more stages and 1 or more tiles, not {self}")
        if self.warps not in (None, *range(1, 33)):
            raise ctm.LaunchError(f"decode takes 1 to 32 warps of each SM, not {self.warps!r}")


@ctm.kernel(block=ctm.warp.SIZE)
def decode_kernel(
    q: cute.Tensor,
    k_cache: cute.Tensor,
    v_cache: cute.Tensor,
    page_table: cute.Tensor,
    lengths: cute.Tensor,
    out: cute.TensorMut,
    lse: cute.TensorMut | None,
    scoring: Scoring,
    scales: CacheScales | None,
    parts: Parts | None,
    head_dim: ctm.Const[int],
    page_multiple: ctm.Const[int],
    config: ctm.Const[DecodeConfig],
) -> None:
    """`q` and `out` are (batch, queries, heads, head size). There is one query, unless `scoring` is causal.

    With `parts` the keys are divided evenly. Else `out` has the batch once for each split, and for a merge `lse` has a
    last axis of `STATE`. The head size is at most `head_dim`, and the page size a multiple of `page_multiple`.
    """
    cache, several = PagedCache(k_cache, v_cache, page_table, scales), scoring.ahead is not None
    q, out = q.require_multiple(cute.vector_size(k_cache.dtype)), out.require_multiple(VECTOR)
    (batches, queries, heads, columns), kv_heads = q.shape, k_cache.shape[2]
    workers = ctm.on_host(out.shape[0] // max(batches, 1)) if parts is None else parts.workers(out)
    ctm.require_tensor(k_cache, dtype=q.dtype if scales is None else ctm.Float8E4M3, shape=(None, None, None, columns))
    ctm.require_tensor(
        out, shape=(workers * batches if parts is None else batches, queries if several else 1, heads, columns)
    )
    ctm.require_tensor(page_table, shape=(batches, None))
    ctm.require_tensor(lengths, shape=(batches,))
    if lse is not None:
        ctm.require_tensor(lse, shape=(*out.shape[:3], STATE) if lse.rank == 4 else out.shape[:3])
    if scoring.sinks is not None:
        ctm.require_tensor(scoring.sinks, shape=(heads,))
    ctm.require((out.shape[1] == queries) & (heads % max(kv_heads, 1) == 0), "`q` does not fit `out` and the cache")
    ctm.require(columns <= head_dim, f"the head size is at most {head_dim}")
    ctm.require(k_cache.shape[1] % page_multiple == 0, f"the page size must be a multiple of {page_multiple}")
    ctm.require(cache.capacity <= MOST_TOKENS, f"a sequence's pages may hold up to {MOST_TOKENS} keys")
    # Heads come first, since neighbouring CTAs then read neighbouring memory.
    row_tiles = cute.ceil_div(queries * (heads // max(kv_heads, 1)), ROWS)
    work = tuple(ctm.on_host(ctm.Int32(n)) for n in (row_tiles, kv_heads, batches if parts is None else 1, workers))
    ctm.launch_with(grid=math.prod(map(ctm.Int64, work)))
    ctm.launch_with(min_resident_blocks=1)  # or ptxas may spill to fit more CTAs than shared memory has room for
    row_tile, kv_head, batch, worker = cute.idx2crd(ctm.block.index(), work)
    warp = WarpAttention(
        *(q, cache, scoring, (kv_head, row_tile)),
        several=several,
        in_loop=parts is not None,
        tile=(config.keys, head_dim),
        stages=config.stages,
        page_multiple=page_multiple,
    )
    cute.follow_previous_kernel()

    if parts is None:
        length = lengths[batch]
        assert 0 <= length <= cache.capacity, BAD_LENGTH
        mask = warp.mask(length)
        plan = Splits(mask, workers, config.keys, config.fewest_tiles)
        if worker < plan.used:
            warp.store(
                warp.attend(batch, mask, *plan.tiles_of(worker), worker == 0), out, lse, worker * batches + batch
            )
        return

    def tiles_of(length: ctm.Index) -> ctm.Index:
        return seen_tiles(warp.mask(length), config.keys)[1]

    capacity = ctm.on_host(ctm.Int32(cache.capacity))
    division = EvenDivision(
        lengths, capacity, tiles_of, capacity // config.keys + 1, worker, workers, _GAP, config.fewest_tiles
    )
    records = (row_tile == 0) & (kv_head == 0) & (ctm.warp.lane() == 0)
    if records:
        parts.start_records(division)
    for segment in division:
        assert lengths[segment.batch] == segment.length, BAD_LENGTH
        if records:
            parts.record(division, segment)
        mask, is_first = warp.mask(segment.length), segment.first == 0
        skipped = seen_tiles(mask, config.keys)[0]
        attended = warp.attend(segment.batch, mask, skipped + segment.first, skipped + segment.stop, is_first)
        if segment.is_whole:
            warp.store(attended, out, lse, segment.batch)
        else:
            warp.store(attended, parts.values, parts.states, Parts.slot(worker, is_first))
