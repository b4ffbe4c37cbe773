"""One warp's attention to a run of one sequence's tiles of keys, which it streams through shared memory by cp.async.

The rows of the MMA are the query heads that share a KV head, for each query in turn, so the cache is read once.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import ctm_py as ctm
import cute_py as cute

from ..flash_attention.softmax import KeyMask, OnlineSoftmax, RowMax, Scoring, correct, normalizer
from .cache import VECTOR, PagedCache, ThreadRuns
from .fp8 import convert_queries, in_order_of_values, load_keys, load_values
from .parts import by_rows, store_state

ROWS = 16  # of one warp
_MOST_IN_REGISTERS = 128  # the head size up to which Q fits beside the accumulator


class Attended(NamedTuple):
    """This thread's part of the rows' results, and their softmax."""

    values: cute.Fragment
    row_max: RowMax
    row_sum: cute.Fragment


class WarpAttention:
    """For one tile of the rows of one KV head. `q` is (batch, queries, heads, head size).

    Unless `several`, there is one query. The page size is a multiple of `page_multiple`. `in_loop` says that it
    attends more than once: what it does for each sequence is then not unrolled, since those addresses would be spilled.
    """

    def __init__(
        self,
        q: cute.Tensor,
        cache: PagedCache[cute.Tensor],
        scoring: Scoring,
        place: tuple[ctm.Index, ctm.Index],
        *,
        several: bool,
        in_loop: bool,
        tile: tuple[int, int],
        stages: int,
        page_multiple: int,
    ) -> None:
        self.q, self.cache, self.scoring, (self.kv_head, self.row_tile) = q, cache, scoring, place
        self.several, self.tile, self.stages, self.page_multiple = several, tile, stages, page_multiple
        self.in_loop = in_loop
        self.queries = ctm.on_host(ctm.Int32(q.shape[1])) if several else 1
        self.group = ctm.on_host(ctm.Int32(q.shape[2] // max(cache.keys.shape[2], 1)))
        self.is_fp8 = cache.keys.dtype is ctm.Float8E4M3
        self.mma = cute.TiledMma(cute.MmaSyncAtom(ctm.Float16 if self.is_fp8 else q.dtype))
        staged = cute.staged_layout(cute.operand_layout(cache.keys.dtype, tile), stages)
        self.query_tile = cute.shared_tensor(q.dtype, cute.operand_layout(q.dtype, (ROWS, tile[1])), name="queries")
        self.rings = [cute.shared_tensor(cache.keys.dtype, staged, name=name) for name in ("keys", "values")]
        self.query_factors = cute.shared_tensor(ctm.Float32, ROWS, name="query_factors") if self.is_fp8 else None

    def mask(self, length: ctm.Index) -> KeyMask:
        return KeyMask(self.scoring, self.queries, ctm.Int32(length))

    def _locate(self, row: ctm.Index) -> tuple[ctm.Index, ctm.Index, ctm.Condition]:
        """The query and the head of a row of the tile, and whether it exists. If not, they are the last row's."""
        number, count = self.row_tile * ROWS + row, self.queries * self.group
        nearest = max(min(number, count - 1), 0)
        query, member = divmod(nearest, max(self.group, 1)) if self.several else (0, nearest)
        return query, self.kv_head * self.group + member, number < count

    def _start_loading_queries(self, batch: ctm.Index) -> None:
        vectors = self.tile[1] // VECTOR
        first, column = divmod(ctm.warp.lane(), vectors)
        steps = 0, ROWS, ctm.warp.SIZE // vectors
        for row in ctm.runtime_range(*steps, unroll=1) if self.in_loop else ctm.static_range(*steps):
            query, head, exists = self._locate(first + row)
            lines = self.q[batch, query, head, :], self.query_tile[first + row, :]
            cute.copy_async(
                lines[0].local_tile(VECTOR, column),
                lines[1].local_tile(VECTOR, column),
                exists & (column * VECTOR < self.q.shape[3]),
                clip=False,
                vector_bytes=2,
            )
        cute.cp_async_commit_group()

    def _start_loading(self, batch: ctm.Index, mask: KeyMask, key_tile: ctm.Index, stage: ctm.Index) -> None:
        """Of a tile of K and one of V. Keys that no query sees are not read, and arrive as zeros."""
        cache, width = self.cache, cute.vector_size(self.cache.keys.dtype)
        runs = ThreadRuns(self.tile, width, ctm.warp.SIZE, self.page_multiple)
        for part in ctm.static_range(runs.count):
            page, slot, seen = runs.locate(cache, batch, (mask.start(0), mask.keys), key_tile, part)
            for pages, ring in zip((cache.keys, cache.values), self.rings, strict=True):
                source, destination = runs.source(pages, page, slot, self.kv_head), ring[:, :, stage]
                cute.copy_async(source, runs.destination(destination, part), seen, clip=False)

    def _products(self, query: cute.Tensor, keys: cute.Tensor) -> cute.Fragment:
        mma, qk = self.mma, self.mma.accumulator((ROWS, self.tile[0]))
        if not self.is_fp8:
            mma.multiply(qk, query, keys, accumulate=False)
            return qk.load()
        for step in ctm.static_range(self.tile[1] // 32):
            columns = query.local_tile((ROWS, 32), (0, step))
            mma.multiply(qk, columns, load_keys(mma, keys, step), accumulate=step > 0)
        return qk.load()

    def _add_values(self, acc: cute.TensorMut, probabilities: cute.Fragment, values: cute.Tensor) -> None:
        if not self.is_fp8:
            return self.mma.multiply(acc, probabilities, values.T)
        held = self.mma.as_a(probabilities)
        for step in ctm.static_range(self.tile[0] // 16):
            self.mma.multiply(acc, self.mma.step_along_k(held, step), load_values(self.mma, values, step))

    def attend(
        self, batch: ctm.Index, mask: KeyMask, first: ctm.Index, stop: ctm.Index, takes_sink: ctm.Condition
    ) -> Attended:
        """To the tiles from `first` to before `stop`. One of a sequence's warps `takes_sink`."""
        mma, scoring, stages, (keys, head_dim) = self.mma, self.scoring, self.stages, self.tile

        def start_loading(step: ctm.Index) -> None:
            if first + step < stop:
                self._start_loading(batch, mask, first + step, step % stages)
            cute.cp_async_commit_group()

        self._start_loading_queries(batch)
        for step in ctm.runtime_range(stages - 1, unroll=1):
            start_loading(step)
        key_scale, value_scale = self.cache.scales_of(self.kv_head)
        cute.cp_async_wait_group(stages - 1)
        ctm.block.sync()
        query: cute.Tensor = self.query_tile
        if self.query_factors is not None:
            query = convert_queries(self.query_tile, self.query_factors)
            ctm.block.sync()
            row_factors = mma.partition_rows(self.query_factors).load() * key_scale
        elif head_dim <= _MOST_IN_REGISTERS:
            query = mma.load_a(query)
        softmax, acc = OnlineSoftmax(mma, ROWS), mma.accumulator((ROWS, head_dim), initial=0)
        down, across = mma.coordinates((ROWS, keys))
        queries, heads = down.map(lambda row: self._locate(row)[0]), down.map(lambda row: self._locate(row)[1])

        for step in ctm.runtime_range(stop - first, unroll=1):
            start_loading(step + stages - 1)
            cute.cp_async_wait_group(stages - 1)
            ctm.block.sync()
            qk, first_key = self._products(query, self.rings[0][:, :, step % stages]), (first + step) * keys
            if self.is_fp8:
                qk *= row_factors
            last_key = max(mask.keys - 1, 0)  # a function that looks keys up in a table gets none beyond the end
            scores, factor = scoring.in_base_two(
                qk, batch, heads, queries, ctm.math.minimum(across + first_key, last_key)
            )
            if mask.hides_any(0, self.queries, first_key, keys):
                scores = mask.apply(scores, queries, across + first_key)
            probabilities, correction = softmax.weigh_first(scores, factor)
            correct(acc, correction)
            self._add_values(acc, probabilities, self.rings[1][:, :, step % stages])
            ctm.block.sync()

        row_max, row_sum, factors = softmax.row_max, mma.reduce_rows(softmax.row_sum), value_scale
        if (logits := scoring.sinks) is not None:
            sinks = cute.where(takes_sink, heads.map(lambda head: logits[head]).to(ctm.Float32), -math.inf)
            row_max, row_sum, correction = row_max.with_sink(row_sum, sinks)
            factors = correction * value_scale
        return Attended(acc.load() * (normalizer(row_sum) * factors), row_max, row_sum)

    def store(self, attended: Attended, out: cute.TensorMut, lse: cute.TensorMut | None, index: ctm.Index) -> None:
        """To `out[index]`, which is (queries, heads, head size). An `lse` with a further axis gets a part's state."""
        rows, unit = self.mma.coordinates((ROWS, self.tile[0]))[0], cute.vector_size(self.cache.keys.dtype)
        units = cute.Fragment([first < out.shape[3] for first in ctm.static_range(0, self.tile[1], unit)])
        inside = units.reshape((1, len(units))).broadcast_to((unit // 4, len(units)))  # a lane has a quarter of each
        for row, values, half, rest, row_sum in zip(
            rows, by_rows(attended.values), *attended.row_max, attended.row_sum, strict=True
        ):
            query, head, exists = self._locate(row)
            if exists:
                line = out[index, query, head, :].local_tile(self.tile[1], 0)
                held = self.mma.partition_columns(in_order_of_values(line) if self.is_fp8 else line)
                held.store(values.reshape(held.shape), inside.reshape(held.shape))
                if lse is not None and self.mma.leads_rows():
                    if lse.rank == 4:
                        store_state(lse[index, query, head, :], RowMax(half, rest), row_sum)
                    else:
                        lse[index, query, head] = RowMax(half, rest).log_sum(row_sum)
