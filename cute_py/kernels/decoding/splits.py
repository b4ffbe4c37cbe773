"""A fixed number of splits for each sequence, and the kernel that merges them.

Lengths are known only on the device, so each sequence uses as many of the launch's splits as it needs. With 3 splits:

    tiles of keys    1      4          9
    split 0 takes    0      0 1        0 1 2
    split 1                 2 3        3 4 5
    split 2                            6 7 8
"""

from __future__ import annotations

import ctm_py as ctm
import cute_py as cute

from ..flash_attention.softmax import NO_MAX, KeyMask, RowMax, Scoring, normalizer
from .parts import STATE, higher

_MERGING_LANES = 8  # that share the splits of one vector of the result
_MERGED_VECTOR = 4


def seen_tiles(mask: KeyMask, keys: int) -> tuple[ctm.Index, ctm.Index]:
    """The first tile of so many keys that any query sees, and how many they see. There is always one."""
    last = max(mask.keys - 1, 0) // keys
    first = min(mask.start(0) // keys, last)
    return first, max(last + 1 - first, 1)


class Splits:
    """Of one sequence. The first `used` splits have `each` tiles or, for the last, fewer."""

    def __init__(self, mask: KeyMask, count: ctm.Index, keys: int, fewest_tiles: int) -> None:
        self.first, self.tiles = seen_tiles(mask, keys)
        self.each = max(cute.ceil_div(self.tiles, max(ctm.Int32(count), 1)), fewest_tiles)
        self.used = cute.ceil_div(self.tiles, self.each)

    def tiles_of(self, split: ctm.Index) -> tuple[ctm.Index, ctm.Index]:
        """The first, and one past the last."""
        return self.first + split * self.each, self.first + min((split + 1) * self.each, self.tiles)


@ctm.kernel
def merge_kernel(
    parts: cute.Tensor,
    states: cute.Tensor,
    lengths: cute.Tensor,
    out: cute.TensorMut,
    lse: cute.TensorMut | None,
    scoring: Scoring,
    head_dim: ctm.Const[int],
    keys: ctm.Const[int],
    fewest_tiles: ctm.Const[int],
) -> None:
    """Weighs each used split by its share of the softmax's sum.

    `out` is (batch, queries, heads, head size). `parts` and `states` have the batch once for each split.
    """
    batches, queries, heads, columns = out.shape
    splits = ctm.on_host(parts.shape[0] // max(batches, 1))
    ctm.require_tensor(parts, shape=(splits * batches, queries, heads, columns))
    ctm.require_tensor(states, shape=(*parts.shape[:3], STATE))
    ctm.require_tensor(lengths, shape=(batches,))
    if lse is not None:
        ctm.require_tensor(lse, shape=out.shape[:3])
    ctm.require(
        (columns <= head_dim) & (columns % _MERGED_VECTOR == 0), f"need whole vectors, up to {head_dim} columns"
    )
    ctm.launch_with(block=head_dim // _MERGED_VECTOR * _MERGING_LANES, grid=(batches * heads, queries))
    ctm.launch_with(min_resident_blocks=1)  # or ptxas may spill to fit more
    (head, batch), query = cute.idx2crd(ctm.block.index(0), (heads, batches)), ctm.block.index(1)
    vector, lane = divmod(ctm.thread.index(), _MERGING_LANES)
    inside, exp2 = vector * _MERGED_VECTOR < columns, ctm.math.fast.exp2
    cute.follow_previous_kernel()

    row_max = RowMax(*map(ctm.Float32, NO_MAX))
    row_sum, acc = ctm.Float32(0), cute.full(_MERGED_VECTOR, 0, ctm.Float32)
    plan = Splits(KeyMask(scoring, ctm.Int32(queries), ctm.Int32(lengths[batch])), splits, keys, fewest_tiles)
    for split in ctm.runtime_range(lane, plan.used, _MERGING_LANES):
        slot = split * batches + batch
        part = parts[slot, query, head, :].local_tile(_MERGED_VECTOR, cute.where(inside, vector, 0)).load()
        half, rest, part_sum, _ = states[slot, query, head, :].local_tile(STATE, 0).load()
        highest = higher(row_max, (half, rest))
        old, new = exp2(row_max.minus(highest)), exp2(RowMax(half, rest).minus(highest)) * part_sum
        row_max, row_sum, acc = highest, row_sum * old + new, acc * old + part.reshape(acc.shape) * new

    highest = RowMax(*cute.warp_reduce(tuple(row_max), lambda a, b: tuple(higher(a, b)), _MERGING_LANES))
    share = exp2(row_max.minus(highest))
    row_sum, acc = (cute.warp_reduce(own * share, width=_MERGING_LANES) for own in (row_sum, acc))
    if inside & (lane == 0):
        out[batch, query, head, :].local_tile(_MERGED_VECTOR, vector).store(acc * normalizer(row_sum))
    if lse is not None and ctm.thread.index() == 0:
        lse[batch, query, head] = highest.log_sum(row_sum)
