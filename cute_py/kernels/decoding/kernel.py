"""Decode attention's two kernels. Each warp takes one split of a sequence's keys, and the second merges the splits.

The query heads that share a KV head are the rows of the MMA, so the cache is read once. Lengths are known only on the
device, so a launch has a fixed number of splits, and each sequence uses as many as it needs. With 3 splits:

    tiles of keys    1      4          9
    split 0 takes    0      0 1        0 1 2
    split 1                 2 3        3 4 5
    split 2                            6 7 8
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import ctm_py as ctm
import cute_py as cute

from ..flash_attention.problem import MOST_TOKENS
from ..flash_attention.softmax import NO_MAX, KeyMask, OnlineSoftmax, RowMax, Scoring, correct, normalizer
from .cache import VECTOR, PagedCache

ROWS = 16  # query heads of one warp
_MERGING_LANES = 8  # that share the splits of one vector of the result
_MERGED_VECTOR = 4
STATE = 4  # floats of a split's softmax: two of `row_max`, `row_sum`, and one that fills the vector


@dataclass(frozen=True)
class DecodeConfig:
    """A warp has `stages` tiles of `keys` keys in shared memory. No split is planned with fewer than `fewest_tiles`."""

    keys: int = 16
    stages: int = 3
    fewest_tiles: int = 2

    def __post_init__(self) -> None:
        if self.keys not in (16, 32, 64) or self.stages < 2 or self.fewest_tiles < 1:
            raise ctm.LaunchError(f"decode needs 16, 32 or 64 keys, 2 or more stages and 1 or more tiles, not {self}")


class Splits:
    """Of one sequence. The first `used` splits have `each` tiles or, for the last, fewer."""

    def __init__(self, length: ctm.Index, count: ctm.Index, scoring: Scoring, config: DecodeConfig) -> None:
        self.mask = KeyMask(scoring, 1, ctm.Int32(length))
        self.first, self.last = self.mask.key_tiles(0, 1, config.keys)
        tiles = max(self.last + 1 - self.first, 1)
        self.each = max(cute.ceil_div(tiles, max(ctm.Int32(count), 1)), config.fewest_tiles)
        self.used = cute.ceil_div(tiles, self.each)

    def tiles_of(self, split: ctm.Index) -> tuple[ctm.Index, ctm.Index]:
        """The first, and one past the last."""
        start = self.first + split * self.each
        return start, min(start + self.each, self.last + 1)


def _start_loading(
    cache: PagedCache[cute.Tensor],
    place: tuple[ctm.Index, ctm.Index],
    mask: KeyMask,
    first_key: ctm.Index,
    tiles: list[cute.TensorMut],
    page_multiple: int,
) -> None:
    """Of a tile of K and one of V. Keys that the query does not see are not read, and arrive as zeros.

    A lane takes one vector of neighbouring keys, so that it looks up few pages.
    """
    (batch, head), (keys, head_dim) = place, (mode.size for mode in (tiles[0][:, 0], tiles[0][0, :]))
    team, column = divmod(ctm.warp.lane(), head_dim // VECTOR)
    share = keys * head_dim // VECTOR // ctm.warp.SIZE
    run = math.gcd(share, page_multiple)
    start, stop = mask.start(0), cute.where(column * VECTOR < cache.keys.shape[3], mask.stop(0), 0)
    for part in ctm.static_range(share // run):
        number = team * (share // run) + part
        key = first_key + number * run
        page, slot = cache.locate(batch, key, wanted=(key + run > start) & (key < stop))
        seen = cute.Fragment([(key + row >= start) & (key + row < stop) for row in ctm.static_range(run)], (run, 1))
        for pages, tile in zip((cache.keys, cache.values), tiles, strict=True):
            source = pages[page, :, head, :].local_tile((run, VECTOR), (slot // run, column))
            cute.copy_async(source, tile.local_tile((run, VECTOR), (number, column)), seen, clip=False)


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
    head_dim: ctm.Const[int],
    page_multiple: ctm.Const[int],
    config: ctm.Const[DecodeConfig],
) -> None:
    """`q` is (batch, KV heads, group, head size). `out` has the splits before that, and `lse` has no head size.

    For a merge, `lse` has a last axis of `STATE`, since a large log-sum-exp is too coarse to weigh a split by.
    The head size is at most `head_dim`, and the page size a multiple of `page_multiple`.
    """
    cache, dtype, stages = PagedCache(k_cache, v_cache, page_table), q.dtype, config.stages
    q, out = q.require_multiple(VECTOR), out.require_multiple(VECTOR)
    splits, batches, kv_heads, group, _ = out.shape
    ctm.require_tensor(k_cache, dtype=dtype, shape=(None, None, kv_heads, q.shape[3]))
    ctm.require_tensor(q, shape=out.shape[1:])
    ctm.require_tensor(page_table, shape=(batches, None))
    ctm.require_tensor(lengths, shape=(batches,))
    if lse is not None:
        ctm.require_tensor(lse, shape=(*out.shape[:4], STATE) if lse.rank == 5 else out.shape[:4])
    ctm.require(q.shape[3] <= head_dim, f"the head size is at most {head_dim}")
    ctm.require(k_cache.shape[1] % page_multiple == 0, f"the page size must be a multiple of {page_multiple}")
    ctm.require(cache.capacity <= MOST_TOKENS, f"a sequence's pages may hold up to {MOST_TOKENS} keys")
    # Heads come first, since neighbouring CTAs then read neighbouring memory.
    work = tuple(ctm.on_host(ctm.Int32(n)) for n in (cute.ceil_div(group, ROWS), kv_heads, batches, splits))
    ctm.launch_with(grid=math.prod(map(ctm.Int64, work)))
    ctm.launch_with(min_resident_blocks=1)  # or ptxas may spill to fit more CTAs than shared memory has room for

    mma, shape = cute.TiledMma(cute.MmaSyncAtom(dtype)), (ROWS, config.keys)
    staged = cute.staged_layout(cute.operand_layout(dtype, (config.keys, head_dim)), stages)
    queries = cute.shared_tensor(dtype, cute.operand_layout(dtype, (ROWS, head_dim)))
    keys = cute.shared_tensor(dtype, staged)
    values = cute.shared_tensor(dtype, staged)
    row_tile, kv_head, batch, split = cute.idx2crd(ctm.block.index(), work)
    cute.follow_previous_kernel()

    length = lengths[batch]
    assert 0 <= length <= cache.capacity, "a length is negative, or more than its row of `page_table` holds"
    plan = Splits(length, splits, scoring, config)
    if split >= plan.used:
        return
    first, stop = plan.tiles_of(split)

    def start_loading(step: ctm.Index) -> None:
        if first + step < stop:
            tiles = [ring[:, :, step % stages] for ring in (keys, values)]
            _start_loading(cache, (batch, kv_head), plan.mask, (first + step) * config.keys, tiles, page_multiple)
        cute.cp_async_commit_group()

    cute.cooperative_copy(
        q[batch, kv_head, :, :].local_tile((ROWS, head_dim), (row_tile, 0)), queries, asynchronous=True
    )
    cute.cp_async_commit_group()
    for step in ctm.runtime_range(stages - 1, unroll=1):
        start_loading(step)
    cute.cp_async_wait_group(stages - 1)
    ctm.block.sync()
    query, softmax, acc = mma.load_a(queries), OnlineSoftmax(mma, ROWS), mma.accumulator((ROWS, head_dim), initial=0)
    down, across = mma.coordinates(shape)
    members = down + row_tile * ROWS
    heads = kv_head * group + ctm.math.minimum(members, group - 1)

    for step in ctm.runtime_range(stop - first, unroll=1):
        start_loading(step + stages - 1)
        cute.cp_async_wait_group(stages - 1)
        ctm.block.sync()
        qk, first_key = mma.accumulator(shape), (first + step) * config.keys
        mma.multiply(qk, query, keys[:, :, step % stages], accumulate=False)
        last_key = max(plan.mask.keys - 1, 0)  # a function that looks keys up in a table gets none beyond the end
        scores, factor = scoring.in_base_two(qk.load(), batch, heads, 0, ctm.math.minimum(across + first_key, last_key))
        if plan.mask.hides_any(0, 1, first_key, config.keys):
            scores = plan.mask.apply(scores, cute.full(1, 0), across + first_key)
        probabilities, correction = softmax.weigh_first(scores, factor)
        correct(acc, correction)
        mma.multiply(acc, probabilities, values[:, :, step % stages].T)
        ctm.block.sync()

    row_sums = mma.reduce_rows(softmax.row_sum)
    rows_out = out[split, batch, kv_head, :, :].local_tile((ROWS, head_dim), (row_tile, 0))
    mma.store_c(acc.load() * normalizer(row_sums), rows_out)
    if lse is not None:
        for member, half, rest, row_sum in zip(members, *softmax.row_max, row_sums, strict=True):
            if mma.leads_rows() & (member < group):
                if lse.rank == 5:
                    lse[split, batch, kv_head, member, :].local_tile(STATE, 0).store(
                        cute.Fragment([half, rest, row_sum, row_sum])
                    )
                else:
                    lse[split, batch, kv_head, member] = RowMax(half, rest).log_sum(row_sum)


def _higher(a: tuple[ctm.Scalar, ...], b: tuple[ctm.Scalar, ...]) -> RowMax:
    return RowMax(*a).replaced(RowMax(*b).minus(RowMax(*a)) > 0, RowMax(*b))


@ctm.kernel
def merge_kernel(
    parts: cute.Tensor,
    states: cute.Tensor,
    lengths: cute.Tensor,
    out: cute.TensorMut,
    lse: cute.TensorMut | None,
    scoring: Scoring,
    head_dim: ctm.Const[int],
    config: ctm.Const[DecodeConfig],
) -> None:
    """Weighs each used split by its share of the softmax's sum. `parts` is (splits, batch, heads, head size)."""
    splits, batches, heads, columns = parts.shape
    ctm.require_tensor(states, shape=(splits, batches, heads, STATE))
    ctm.require_tensor(lengths, shape=(batches,))
    ctm.require_tensor(out, shape=(batches, heads, columns))
    if lse is not None:
        ctm.require_tensor(lse, shape=(batches, heads))
    ctm.require(
        (columns <= head_dim) & (columns % _MERGED_VECTOR == 0), f"need whole vectors, up to {head_dim} columns"
    )
    ctm.launch_with(block=head_dim // _MERGED_VECTOR * _MERGING_LANES, grid=batches * heads)
    head, batch = cute.idx2crd(ctm.block.index(), (heads, batches))
    vector, lane = divmod(ctm.thread.index(), _MERGING_LANES)
    inside, exp2 = vector * _MERGED_VECTOR < columns, ctm.math.fast.exp2
    cute.follow_previous_kernel()

    row_max = RowMax(*map(ctm.Float32, NO_MAX))
    row_sum, acc = ctm.Float32(0), cute.full(_MERGED_VECTOR, 0, ctm.Float32)
    for split in ctm.runtime_range(lane, Splits(lengths[batch], splits, scoring, config).used, _MERGING_LANES):
        part = parts[split, batch, head, :].local_tile(_MERGED_VECTOR, cute.where(inside, vector, 0)).load()
        half, rest, part_sum, _ = states[split, batch, head, :].local_tile(STATE, 0).load()
        higher = _higher(row_max, (half, rest))
        old, new = exp2(row_max.minus(higher)), exp2(RowMax(half, rest).minus(higher)) * part_sum
        row_max, row_sum, acc = higher, row_sum * old + new, acc * old + part.reshape(acc.shape) * new

    highest = RowMax(*cute.warp_reduce(tuple(row_max), lambda a, b: tuple(_higher(a, b)), _MERGING_LANES))
    share = exp2(row_max.minus(highest))
    row_sum, acc = (cute.warp_reduce(own * share, width=_MERGING_LANES) for own in (row_sum, acc))
    if inside & (lane == 0):
        out[batch, head, :].local_tile(_MERGED_VECTOR, vector).store(acc * normalizer(row_sum))
    if lse is not None and ctm.thread.index() == 0:
        lse[batch, head] = highest.log_sum(row_sum)
