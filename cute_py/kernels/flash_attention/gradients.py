"""What every target's attention backward shares. It stores no scores, but finds them again, tile by tile:

    P  = exp(scale * q @ kᵀ - lse)      dv = Pᵀ @ d_out
    dP = d_out @ vᵀ                     dk = scale * dSᵀ @ q
    dS = P * (dP - delta)               dq = scale * dS @ k

`delta` is each query's sum of P * dP, which equals d_out · out, less the gradient of its `lse`.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import ctm_py as ctm
import cute_py as cute

from .packing import Packing, Span
from .problem import MOST_TOKENS, TensorT
from .softmax import LOG2_E, KeyMask, Scoring, ThreadValueLayout

PASS_ROWS = 128  # the most tokens that a CTA of a `Pass` holds
_THREADS = 256
_WIDEST_RESULT = 128
_MOST_TILES = 1 << 30


@dataclass(frozen=True)
class Operands:
    """Each is (batch, heads, tokens, head size), but `statistics`, which `prepare_backward` writes."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    d_out: cute.Tensor
    statistics: cute.Tensor


class Step(NamedTuple):
    """Where a tile of scores lies."""

    batch: ctm.Index
    head: ctm.Index
    kv_head: ctm.Index
    query_tile: ctm.Index
    key_tile: ctm.Index


def tile_of(tensor: TensorT, batch: ctm.Index, head: ctm.Index, shape: tuple[int, int], tile: ctm.Index) -> TensorT:
    return tensor.slice((batch, head, None, None)).local_tile(shape, (tile, 0))


def place_of(number: ctm.Index, heads: ctm.Index, tiles: ctm.Index) -> tuple[ctm.Index, ctm.Index, ctm.Index]:
    """The batch, the head and the tile, where tiles count fastest."""
    flat_head, tile = divmod(number, max(ctm.Int32(tiles), 1))
    batch, head = divmod(flat_head, max(ctm.Int32(heads), 1))
    return batch, head, tile


@ctm.kernel(block=_THREADS)
def prepare_backward(
    out: cute.Tensor,
    d_out: cute.Tensor,
    lse: cute.Tensor,
    d_lse: cute.Tensor | None,
    statistics: cute.TensorMut,
    counters: cute.TensorMut | None,
    sums: cute.TensorMut | None,
    head_dim: ctm.Const[int],
    rows: ctm.Const[int],
    in_base_two: ctm.Const[bool],
) -> None:
    """Writes (batch, heads, 2, queries in whole tiles of `rows`): `lse`, perhaps `in_base_two`, and `delta`.

    A query that sees no key, or lies beyond the end, gets +∞, so that all its probabilities are 0. It also clears the
    vector `counters`, and `sums`, which is (batch, heads, those queries × `head_dim`).
    """
    ctm.require_tensor(d_out, shape=out.shape)
    ctm.require_tensor(lse, shape=out.shape[:3])
    batches, heads, queries, _ = out.shape
    tiles, width = cute.ceil_div(queries, rows), cute.vector_size(out.dtype)
    ctm.require_tensor(statistics, shape=(batches, heads, 2, tiles * rows))
    ctm.launch_with(grid=batches * heads * tiles)
    cute.follow_previous_kernel()
    if counters is not None:
        for index in range(ctm.thread.index_1d(), counters.size, ctm.grid.size() * _THREADS):
            counters[index] = 0

    batch, head, tile = place_of(ctm.block.index(), heads, tiles)
    lanes = head_dim // width
    row, lane = divmod(ctm.thread.index(), lanes)
    own_queries = [tile * rows + first + row for first in ctm.static_range(0, rows, _THREADS // lanes)]

    def load(tensor: cute.Tensor, query: ctm.Index) -> cute.Fragment:
        vector = tensor.require_multiple(width)[batch, head, :, :].local_tile((1, width), (query, lane))
        return vector.load(vector.in_bounds()).to(ctm.Float32)

    parts = [sum(load(out, query) * load(d_out, query)) for query in own_queries]  # all loads come before any store
    if sums is not None:
        cute.TiledCopy(_THREADS, 4).partition(sums[batch, head, :].local_tile(rows * head_dim, tile)).store(0.0)
    for query, part in zip(own_queries, parts, strict=True):
        log_sum, delta = ctm.Float32(-math.inf), ctm.Float32(cute.warp_reduce(part, width=lanes))
        if lane == 0:
            if query < queries:
                log_sum = lse[batch, head, query].to(ctm.Float32)
                if d_lse is not None:
                    delta -= d_lse[batch, head, query]
            is_empty = log_sum == -math.inf
            statistics[batch, head, 0, query] = ctm.where(is_empty, math.inf, log_sum * (LOG2_E if in_base_two else 1))
            statistics[batch, head, 1, query] = ctm.where(is_empty, 0.0, delta)


class GradientProblem:
    """For tiles of (queries, keys), and heads of up to `head_dim`."""

    def __init__(self, operands: Operands, scoring: Scoring, head_dim: int, tile: tuple[int, int]) -> None:
        self.operands, self.scoring, self.head_dim, self.tile = operands, scoring, head_dim, tile
        self._state_contract()
        q, k = operands.q, operands.k
        self.batches, self.heads, self.queries, self.kv_heads, self.keys = (
            ctm.on_host(ctm.Int32(min(extent, _MOST_TILES))) for extent in (*q.shape[:3], *k.shape[1:3])
        )
        self.group = ctm.on_host(max(self.heads // max(self.kv_heads, 1), 1))
        self.query_tiles, self.key_tiles = cute.ceil_div(self.queries, tile[0]), cute.ceil_div(self.keys, tile[1])
        tiles = ctm.Int64(self.batches) * self.heads * max(self.query_tiles, self.key_tiles)
        ctm.require(tiles <= _MOST_TILES, f"there are over {_MOST_TILES} tiles")
        self.mask = KeyMask(scoring, self.queries, self.keys)

    def narrow(self, queries: Span, keys: Span) -> None:
        """To one of the sequences that are packed in its only batch."""
        whole = self.operands
        by_token = queries.of(whole.q), keys.of(whole.k), keys.of(whole.v), queries.of(whole.d_out)
        self.operands = Operands(*by_token, queries.of(whole.statistics, axis=3))
        self.queries, self.keys = queries.length, keys.length
        self.mask = KeyMask(self.scoring, self.queries, self.keys)

    def _state_contract(self) -> None:
        q, k, v, d_out = self.operands.q, self.operands.k, self.operands.v, self.operands.d_out
        ctm.require_tensor(k, shape=(q.shape[0], None, None, q.shape[3]))
        ctm.require_tensor(v, shape=(*k.shape[:3], None))
        ctm.require_tensor(d_out, shape=(*q.shape[:3], v.shape[3]))
        ctm.require_tensor(self.operands.statistics, shape=(*q.shape[:2], 2, None))
        padded = cute.ceil_div(q.shape[2], self.tile[0]) * self.tile[0]
        ctm.require(self.operands.statistics.shape[3] >= padded, "`statistics` must have whole tiles of queries")
        ctm.require(max(q.shape[3], v.shape[3]) <= self.head_dim, f"need head sizes of up to {self.head_dim}")
        ctm.require(q.shape[1] % max(k.shape[1], 1) == 0, "the heads of `k` must divide those of `q`")
        for count in (q.shape[2], k.shape[2], self.scoring.behind, self.scoring.ahead):
            if count is not None:
                ctm.require(0 <= count <= MOST_TOKENS, f"lengths and windows are from 0 to {MOST_TOKENS}")

    def of_queries(self, tensor: TensorT, step: Step) -> TensorT:
        """The step's tile of q, d_out or dq."""
        return tile_of(tensor, step.batch, step.head, (self.tile[0], self.head_dim), step.query_tile)

    def of_keys(self, tensor: TensorT, step: Step) -> TensorT:
        """The step's tile of k, v, dk or dv."""
        return tile_of(tensor, step.batch, step.kv_head, (self.tile[1], self.head_dim), step.key_tile)

    def statistics(self, step: Step) -> tuple[cute.Tensor, cute.Tensor]:
        """The vectors of `lse` and of `delta`. With no score function, `lse` is in base 2."""
        both = self.operands.statistics[step.batch, step.head, :, :]
        return both[0, :].local_tile(self.tile[0], step.query_tile), both[1, :].local_tile(
            self.tile[0], step.query_tile
        )

    def probabilities(
        self, tv_layout: ThreadValueLayout, products: cute.Fragment, log_sums: cute.Fragment, step: Step, by_key: bool
    ) -> tuple[cute.Fragment, cute.Fragment]:
        """P, and what dP - delta is multiplied by, from a tile of q · k whose rows are keys if `by_key`.

        The second is P times the slope of the score function. Only a tile on an edge of the mask pays for the mask.
        """
        first_query, first_key = step.query_tile * self.tile[0], step.key_tile * self.tile[1]

        def places() -> tuple[cute.Fragment, cute.Fragment]:
            queries, keys = tv_layout.coordinates(self.tile[::-1])[::-1] if by_key else tv_layout.coordinates(self.tile)
            return queries + first_query, keys + first_key

        if self.scoring.modify is None:
            exponents, slopes = ctm.math.fma(products, self.scoring.scale * LOG2_E, -log_sums), None
        else:
            inside = (
                ctm.math.minimum(place, end - 1) for place, end in zip(places(), (self.queries, self.keys), strict=True)
            )
            scores, slopes = self.scoring.with_slopes(products, step.batch, step.head, *inside)
            exponents = (scores - log_sums) * LOG2_E  # in base 2, a mask's lowest f32 would overflow
        if self.mask.hides_any(first_query, self.tile[0], first_key, self.tile[1]):
            exponents = (self.mask.apply_by_key if by_key else self.mask.apply)(exponents, *places())
        probabilities: cute.Fragment = ctm.math.fast.exp2(exponents)
        if slopes is None:
            return probabilities, probabilities
        return probabilities, cute.where(probabilities == 0, 0.0, probabilities * slopes)  # a hidden slope may be NaN


class Sweep(abc.ABC):
    """The `count` steps of one CTA."""

    first: Step
    count: ctm.Index

    @abc.abstractmethod
    def after(self, step: Step) -> Step: ...

    def __iter__(self) -> Iterator[Step]:
        step = self.first
        for _ in ctm.runtime_range(self.count, unroll=1):
            yield step
            step = self.after(step)


class KeySweep(Sweep):
    """The steps of one tile of keys: its tiles of queries from the last to the first, each for the group's heads."""

    def __init__(self, problem: GradientProblem, batch: ctm.Index, kv_head: ctm.Index, tile: ctm.Index) -> None:
        (queries, keys), self.group = problem.tile, problem.group
        start, stop = problem.mask.query_tiles(tile * keys, keys, queries)
        self.count = max(stop - start, 0) * self.group
        self.first = Step(batch, kv_head * self.group, kv_head, stop - 1, tile)

    def after(self, step: Step) -> Step:
        wraps = step.head + 1 == self.first.head + self.group
        head = ctm.where(wraps, self.first.head, step.head + 1)
        return Step(self.first.batch, head, self.first.kv_head, step.query_tile - wraps, self.first.key_tile)


class QuerySweep(Sweep):
    """The steps of one tile of queries."""

    def __init__(self, problem: GradientProblem, batch: ctm.Index, head: ctm.Index, tile: ctm.Index) -> None:
        queries, keys = problem.tile
        first, last = problem.mask.key_tiles(tile * queries, queries, keys)
        self.count = last + 1 - first
        self.first = Step(batch, head, head // problem.group, tile, first)

    def after(self, step: Step) -> Step:
        first = self.first
        return Step(first.batch, first.head, first.kv_head, first.query_tile, step.key_tile + 1)


class Pass:
    """One of two launches that need no sum across CTAs: for dk and dv if `by_key`, and else for dq. It sets the grid.

    They are one algorithm. A CTA holds two tiles of `rows` tokens, (k, v) or (q, d_out), and the other two stream by,
    `columns` tokens at a time. The first of each pair give the scores, and the second dP. Heads of over 128
    are shared among CTAs that each find all the scores, and `width` columns of the gradients.
    """

    is_idle: ctm.Condition = False  # whether this CTA has no work at all

    def __init__(
        self, operands: Operands, scoring: Scoring, head_dim: int, rows: int, columns: int, by_key: bool
    ) -> None:
        self.by_key, self.width = by_key, min(head_dim, _WIDEST_RESULT)
        self.problem = problem = GradientProblem(
            operands, scoring, head_dim, (columns, rows) if by_key else (rows, columns)
        )
        self.heads, self.tiles = (
            (problem.kv_heads, problem.key_tiles) if by_key else (problem.heads, problem.query_tiles)
        )
        ctm.launch_with(grid=(self._ctas(), head_dim // self.width))

    def _ctas(self) -> ctm.Index:
        ctas: ctm.Index = self.problem.batches * self.heads * self.tiles
        return ctas

    def _place(self) -> tuple[ctm.Index, ctm.Index, ctm.Index]:
        return place_of(ctm.block.index(0), self.heads, self.tiles)

    def sweep(self) -> Sweep:
        """This CTA's. Under a causal mask, each head's longest come first."""
        batch, head, tile = self._place()
        if self.by_key:
            return KeySweep(self.problem, batch, head, tile)
        return QuerySweep(self.problem, batch, head, self.tiles - 1 - tile)

    def per_query(self, mma: cute.TiledMma, step: Step) -> list[cute.Fragment]:
        """This thread's `lse` and `delta`, to broadcast to its scores."""
        partition = mma.partition_columns if self.by_key else mma.partition_rows
        parts = map(partition, self.problem.statistics(step))
        return [self._load(part, other) for part, other in zip(parts, (math.inf, 0.0), strict=True)]

    def _load(self, statistics: cute.Tensor, beyond: float) -> cute.Fragment:
        return statistics.load()

    def _pair(self, step: Step, of_keys: bool) -> list[cute.Tensor]:
        problem, operands = self.problem, self.problem.operands
        if of_keys:
            return [problem.of_keys(tensor, step) for tensor in (operands.k, operands.v)]
        return [problem.of_queries(tensor, step) for tensor in (operands.q, operands.d_out)]

    def held(self, step: Step) -> list[cute.Tensor]:
        return self._pair(step, self.by_key)

    def streamed(self, step: Step) -> list[cute.Tensor]:
        return self._pair(step, not self.by_key)

    def own_columns(self, tile: TensorT) -> TensorT:
        if self.width == self.problem.head_dim:
            return tile
        return tile.local_tile((tile.size // self.problem.head_dim, self.width), (0, ctm.block.index(1)))

    def result(self, gradient: cute.TensorMut, step: Step) -> cute.TensorMut:
        return self.own_columns((self.problem.of_keys if self.by_key else self.problem.of_queries)(gradient, step))


class PackedPass(Pass):
    """Of one batch of packed sequences. The CTA's tensors are those of its own sequence."""

    def __init__(
        self,
        packing: Packing,
        operands: Operands,
        scoring: Scoring,
        head_dim: int,
        rows: int,
        columns: int,
        by_key: bool,
    ) -> None:
        self.packing, self.rows = packing, rows
        super().__init__(operands, scoring, head_dim, rows, columns, by_key)
        self.slot = packing.slot(self._tokens(), self.heads, rows, by_key)
        self.problem.narrow(self.slot.queries, self.slot.keys)
        self.tiles = cute.ceil_div(self._tokens(), rows)
        self.is_idle = self.slot.tile >= self.tiles

    def _tokens(self) -> ctm.Index:
        return self.problem.keys if self.by_key else self.problem.queries

    def _ctas(self) -> ctm.Index:
        return self.packing.ctas(self._tokens(), self.heads, self.rows)

    def _place(self) -> tuple[ctm.Index, ctm.Index, ctm.Index]:
        return 0, self.slot.head, self.slot.tile

    def _load(self, statistics: cute.Tensor, beyond: float) -> cute.Fragment:
        return statistics.load(statistics.in_bounds(), beyond)

    def result(self, gradient: cute.TensorMut, step: Step) -> cute.TensorMut:
        return super().result((self.slot.keys if self.by_key else self.slot.queries).of(gradient), step)
