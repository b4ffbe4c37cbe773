"""What every target's MLA shares: the contract, the division of the keys, the mask and where results go.

All heads share one key of 576, whose first 512 are also the value and whose last 64 carry RoPE. So the rows of the MMAs
are all of a sequence's queries and heads, and a tile of the cache is loaded once for both products.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import ctm_py as ctm
import cute_py as cute

from ..decoding.division import EvenDivision, Segment
from ..decoding.parts import Parts, by_rows, store_state
from ..flash_attention.problem import MOST_TOKENS
from ..flash_attention.softmax import LOG2_E, MOST_SLACK, OnlineSoftmax, RowMax, ThreadValueLayout, normalizer

VALUE_DIM, ROPE_DIM = 512, 64
KEY_DIM = VALUE_DIM + ROPE_DIM


@dataclass(frozen=True)
class MlaConfig:
    """Starting a sequence counts as `gap` tiles of keys, and no CTA is planned with fewer than `fewest_tiles`.

    `slack` is that of `OnlineSoftmax`. With wgmma, two CTAs that have the same keys may `multicast` them, and a tile is
    brought to L2 while it waits for a stage if `prefetch`. None leaves those to the call. A tile's probabilities are
    handed on when `handoff` ninths of the next tile's scores have been started.
    """

    gap: int = 2
    fewest_tiles: int = 2
    slack: float = 8
    multicast: bool | None = None
    prefetch: bool | None = None
    handoff: int = 7

    def __post_init__(self) -> None:
        limits = {"gap": (0, 64), "fewest_tiles": (1, 4096), "slack": (0, MOST_SLACK), "handoff": (0, 8)}
        for name, (least, most) in limits.items():
            value, kinds = getattr(self, name), (int, float) if name == "slack" else (int,)
            if type(value) not in kinds or not least <= value <= most:
                raise ctm.LaunchError(f"`{name}` of an MlaConfig is from {least} to {most}, not {value!r}")


@dataclass(frozen=True)
class Operands:
    """A kernel's argument. `q` is (batch, rows, 576), with `heads` rows for each query, and the scale is positive.

    `out` is (batch, 1, rows, 512), as `Parts` has it, and `lse` is (batch, 1, rows).
    """

    q: cute.Tensor
    cache: cute.Tensor
    page_table: cute.Tensor
    lengths: cute.Tensor
    out: cute.TensorMut
    lse: cute.TensorMut | None
    parts: Parts
    heads: ctm.Int32
    scale: ctm.Float32


class MlaProblem:
    """A CTA has one tile of the rows, and one worker's keys. `tile` is (rows, keys). It sets the grid."""

    def __init__(self, operands: Operands, tile: tuple[int, int], config: MlaConfig) -> None:
        self.operands, self.tile, self.config = operands, tile, config
        q, cache, (batches, rows, _) = operands.q, operands.cache, operands.q.shape
        ctm.require_tensor(q, shape=(None, None, KEY_DIM))
        ctm.require_tensor(cache, dtype=q.dtype, shape=(None, None, KEY_DIM))
        ctm.require_tensor(operands.page_table, shape=(batches, None))
        ctm.require_tensor(operands.lengths, shape=(batches,))
        ctm.require_tensor(operands.out, dtype=q.dtype, shape=(batches, 1, rows, VALUE_DIM))
        if operands.lse is not None:
            ctm.require_tensor(operands.lse, shape=(batches, 1, rows))
        capacity = ctm.Int64(operands.page_table.shape[1]) * cache.shape[1]
        ctm.require(capacity <= MOST_TOKENS, f"a sequence's pages may hold up to {MOST_TOKENS} keys")
        ctm.require((operands.heads > 0) & (rows % max(operands.heads, 1) == 0), "each query must have `heads` rows")
        self.capacity, self.rows = ctm.on_host(ctm.Int32(capacity)), ctm.on_host(ctm.Int32(rows))
        self.queries = ctm.on_host(self.rows // max(operands.heads, 1))
        workers = operands.parts.workers(operands.out)
        ctm.launch_with(grid=(cute.ceil_div(rows, tile[0]), workers))
        self.row_tile, self.worker = ctm.block.index(0), ctm.block.index(1)
        self.division = EvenDivision(
            *(operands.lengths, self.capacity, self._tiles_of, self._tiles_of(self.capacity)),
            *(self.worker, workers, config.gap, config.fewest_tiles),
        )

    def _tiles_of(self, length: ctm.Index) -> ctm.Index:
        tiles: ctm.Index = max(cute.ceil_div(length, self.tile[1]), 1)
        return tiles

    def _first_row(self) -> ctm.Index:
        """For whole warps. What is made from a shuffle is not hoisted out of the loops, where it would be spilled."""
        row: ctm.Index = ctm.warp.uniform(self.row_tile) * self.tile[0]
        return row

    def start_records(self, leads_cta: ctm.Condition) -> None:
        if leads_cta & (self.row_tile == 0):
            self.operands.parts.start_records(self.division)

    def record(self, segment: Segment, leads_cta: ctm.Condition) -> None:
        if leads_cta & (self.row_tile == 0):
            self.operands.parts.record(self.division, segment)

    def q_tile(self, segment: Segment) -> cute.Tensor:
        return self.operands.q[segment.batch, :, :].local_tile((self.tile[0], KEY_DIM), (self.row_tile, 0))

    def softmax(self, tv_layout: ThreadValueLayout, rows: int) -> OnlineSoftmax:
        return OnlineSoftmax(tv_layout, rows, self.config.slack)

    def weigh(
        self, softmax: OnlineSoftmax, qk: cute.Fragment, segment: Segment, key_tile: ctm.Index
    ) -> tuple[cute.Fragment, cute.Fragment]:
        """A tile's probabilities and corrections. The last query sees every key, and each before it one fewer."""
        keys = self.tile[1]
        seen_by_all = segment.length - key_tile * keys - (self.queries - 1)
        if seen_by_all < keys:
            down, across = softmax.holder.coordinates((self.tile[0], keys))
            queries = ctm.math.maximum(down + self._first_row(), 0) // max(self.operands.heads, 1)
            qk = cute.where(across - across[0] < queries + (seen_by_all - across[0]), qk, -math.inf)
        return softmax.weigh_first(qk, self.operands.scale * LOG2_E)

    def finish(self, softmax: OnlineSoftmax, segment: Segment, leads_rows: ctm.Condition) -> cute.Fragment:
        """Writes the log-sum-exp or the part's state, and returns the factor of each row of the accumulator."""
        row_sums, lse = softmax.holder.reduce_rows(softmax.row_sum), self.operands.lse
        rows = softmax.holder.coordinates(self.tile)[0] + self._first_row()
        for row, half, rest, row_sum in zip(rows, *softmax.row_max, row_sums, strict=True):
            if leads_rows & (row < self.rows):
                if not segment.is_whole:
                    states = self.operands.parts.states[self._slot(segment), 0, row, :]
                    store_state(states, RowMax(half, rest), row_sum)
                elif lse is not None:
                    lse[segment.batch, 0, row] = RowMax(half, rest).log_sum(row_sum)
        factors: cute.Fragment = normalizer(row_sums)
        return factors

    def _slot(self, segment: Segment) -> ctm.Index:
        return Parts.slot(self.worker, segment.first == 0)

    def store(self, mma: cute.TiledMma, values: cute.Fragment, segment: Segment, width: int, part: ctm.Index) -> None:
        """An accumulator of `width` columns, as that `part` of this CTA's rows of the result or of its slot."""
        rows = mma.coordinates((self.tile[0], width))[0] + self._first_row()

        def write(results: cute.TensorMut, index: ctm.Index) -> None:
            for row, own in zip(rows, by_rows(values), strict=True):
                if row < self.rows:
                    held = mma.partition_columns(results[index, 0, row, :].local_tile(width, part))
                    held.store(own.reshape(held.shape))

        if segment.is_whole:
            write(self.operands.out, segment.batch)
        else:
            write(self.operands.parts.values, self._slot(segment))
