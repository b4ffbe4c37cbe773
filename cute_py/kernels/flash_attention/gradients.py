"""What every target's attention backward shares. It stores no scores, but finds them again, tile by tile:

    P  = exp(scale * q @ kᵀ - lse)      dv = Pᵀ @ d_out
    dP = d_out @ vᵀ                     dk = scale * dSᵀ @ q
    dS = P * (dP - delta)               dq = scale * dS @ k

`delta` is each query's sum of P * dP, which equals d_out · out, less the gradient of its `lse`.
"""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import ctm_py as ctm
import cute_py as cute

from .packing import Packing, Sequence, Slot
from .problem import MOST_TOKENS, TensorT
from .softmax import LOG2_E, KeyMask, Scoring, ThreadValueLayout
from .tickets import in_bands

PASS_ROWS = 128  # the most tokens that a CTA holds
STATISTICS = 3  # for each query
_MOST_TILES = 1 << 30


@dataclass(frozen=True)
class Operands:
    """Each is (batch, heads, tokens, head size)."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    d_out: cute.Tensor


class Step(NamedTuple):
    """Where a tile of scores lies."""

    batch: ctm.Index
    head: ctm.Index
    kv_head: ctm.Index
    query_tile: ctm.Index
    key_tile: ctm.Index


class Statistics:
    """A thread's part of what `prepare_backward` found of a step's queries: P = 2^((score - peak) × log₂e - log_sum).

    A peak is 0 unless the query's `lse` is large, so most tiles skip it. A query that sees no key, or lies beyond the
    end, has a `log_sum` of +∞. `tile` is (queries, 3), and `spread` gives a vector's values for the thread's scores.
    """

    def __init__(self, tile: cute.Tensor, spread: Callable[[cute.Tensor], cute.Fragment]) -> None:
        self.tile, self.spread, self.log_sums = tile, spread, spread(tile[:, 0])
        lanes = min(tile.shape[0], ctm.warp.SIZE)
        peaks = tile[:, 2].local_tile(tile.shape[0] // lanes, ctm.warp.lane() % lanes).load()
        self.has_peaks = ctm.warp.any(any(peaks != 0))

    def deltas(self) -> cute.Fragment:
        return self.spread(self.tile[:, 1])

    def exponents(self, scores: cute.Fragment, factor: ctm.Number) -> cute.Fragment:
        """Of P in base 2, to which `factor` brings the scores."""
        exponents: cute.Fragment
        if self.has_peaks:  # it reads the log-sums again, so as not to hold them beside the peaks
            exponents = ctm.math.fma(scores - self.spread(self.tile[:, 2]), factor, -self.spread(self.tile[:, 0]))
        else:
            exponents = ctm.math.fma(scores, factor, -self.log_sums)
        return exponents


def padded_queries(queries: int, sequences: int | None) -> int:
    """So many make up `statistics` and the sums of dq, in which each sequence starts a tile of its own."""
    return (cute.ceil_div(queries, PASS_ROWS) if sequences is None else queries // PASS_ROWS + sequences) * PASS_ROWS


class GradientProblem:
    """For tiles of (queries, keys) and heads of up to `head_dim`. `statistics` is (batch, heads, 3, padded queries)."""

    sequence: Sequence | None = None
    first_query: ctm.Index = 0
    queries: ctm.Index
    keys: ctm.Index

    def __init__(
        self, operands: Operands, statistics: cute.Tensor, scoring: Scoring, head_dim: int, tile: tuple[int, int]
    ) -> None:
        self.operands, self._statistics, self.scoring = operands, statistics, scoring
        self.head_dim, self.tile = head_dim, tile
        self._state_contract()
        q, k = operands.q, operands.k
        self.batches, self.heads, self.queries, self.kv_heads, self.keys = (
            ctm.on_host(ctm.Int32(min(extent, _MOST_TILES))) for extent in (*q.shape[:3], *k.shape[1:3])
        )
        self.group = ctm.on_host(max(self.heads // max(self.kv_heads, 1), 1))
        self.padded_tiles = ctm.on_host(ctm.Int32(statistics.shape[3] // tile[0]))
        tiles = ctm.Int64(self.batches) * self.heads * max(self.padded_tiles, cute.ceil_div(self.keys, tile[1]))
        ctm.require(tiles <= _MOST_TILES, f"there are over {_MOST_TILES} tiles")
        self.mask = KeyMask(scoring, self.queries, self.keys)
        self.mask.offset = ctm.on_host(self.mask.offset)  # a parameter takes no register
        self.unit: ctm.Number = scoring.scale if scoring.modify is None else 1.0  # of what `scores` gives

    def within(self, sequence: Sequence) -> GradientProblem:
        """The problem of one of the sequences that are packed in its only batch."""
        own = copy.copy(self)
        own.sequence, (own.first_query, own.queries), own.keys = sequence, sequence.queries, sequence.keys.length
        own.mask = KeyMask(self.scoring, own.queries, own.keys)
        return own

    def _state_contract(self) -> None:
        q, k, v, d_out = self.operands.q, self.operands.k, self.operands.v, self.operands.d_out
        ctm.require_tensor(k, shape=(q.shape[0], None, None, q.shape[3]))
        ctm.require_tensor(v, shape=(*k.shape[:3], None))
        ctm.require_tensor(d_out, shape=(*q.shape[:3], v.shape[3]))
        ctm.require_tensor(self._statistics, shape=(*q.shape[:2], STATISTICS, None))
        padded = cute.ceil_div(q.shape[2], self.tile[0]) * self.tile[0]
        ctm.require(self._statistics.shape[3] >= padded, "`statistics` must have whole tiles of queries")
        ctm.require(max(q.shape[3], v.shape[3]) <= self.head_dim, f"need head sizes of up to {self.head_dim}")
        ctm.require(q.shape[1] % max(k.shape[1], 1) == 0, "the heads of `k` must divide those of `q`")
        for count in (q.shape[2], k.shape[2], self.scoring.behind, self.scoring.ahead):
            if count is not None:
                ctm.require(0 <= count <= MOST_TOKENS, f"lengths and windows are from 0 to {MOST_TOKENS}")

    def of_queries(self, tensor: TensorT, step: Step) -> TensorT:
        """The step's tile of q, d_out or dq."""
        own = tensor if self.sequence is None else self.sequence.queries.of(tensor)
        rows = own.slice((step.batch, step.head, None, None))
        return rows.local_tile((self.tile[0], self.head_dim), (step.query_tile, 0))

    def of_keys(self, tensor: TensorT, step: Step) -> TensorT:
        """The step's tile of k, v, dk or dv."""
        own = tensor if self.sequence is None else self.sequence.keys.of(tensor)
        rows = own.slice((step.batch, step.kv_head, None, None))
        return rows.local_tile((self.tile[1], self.head_dim), (step.key_tile, 0))

    def padded_tile(self, step: Step) -> ctm.Index:
        """Where the step's queries lie among the `padded_queries`."""
        if self.sequence is None:
            return step.query_tile
        return (self.first_query // PASS_ROWS + self.sequence.number) * (PASS_ROWS // self.tile[0]) + step.query_tile

    def statistics_in(self, whole: TensorT, step: Step) -> TensorT:
        own = whole.slice((step.batch, step.head, None, None)).T
        return own.local_tile((self.tile[0], STATISTICS), (self.padded_tile(step), 0))

    def statistics(self, step: Step) -> cute.Tensor:
        return self.statistics_in(self._statistics, step)

    def _places(self, tv_layout: ThreadValueLayout, step: Step, by_key: bool) -> tuple[cute.Fragment, cute.Fragment]:
        queries, keys = tv_layout.coordinates(self.tile[::-1])[::-1] if by_key else tv_layout.coordinates(self.tile)
        return queries + step.query_tile * self.tile[0], keys + step.key_tile * self.tile[1]

    def indices(self, tv_layout: ThreadValueLayout, step: Step, by_key: bool) -> tuple[cute.Fragment | ctm.Index, ...]:
        """What a score function gets, none of which is beyond the end."""
        queries, keys = self._places(tv_layout, step, by_key)
        inside = ctm.math.minimum(queries, self.queries - 1), ctm.math.minimum(keys, self.keys - 1)
        return step.batch if self.sequence is None else self.sequence.number, step.head, *inside

    def scores(
        self, tv_layout: ThreadValueLayout, products: cute.Fragment, step: Step, by_key: bool
    ) -> tuple[cute.Fragment, cute.Fragment | None]:
        """In units of `unit`, from a tile of q · k whose rows are keys if `by_key`; and a score function's slopes."""
        if self.scoring.modify is None:
            return products, None
        return self.scoring.with_slopes(products, *self.indices(tv_layout, step, by_key))

    def masked(self, tv_layout: ThreadValueLayout, scores: cute.Fragment, step: Step, by_key: bool) -> cute.Fragment:
        """Only a tile on an edge of the mask pays for it."""
        queries, keys = self.tile
        if self.mask.hides_any(step.query_tile * queries, queries, step.key_tile * keys, keys):
            scores = (self.mask.apply_by_key if by_key else self.mask.apply)(
                scores, *self._places(tv_layout, step, by_key)
            )
        return scores

    def probabilities(
        self, tv_layout: ThreadValueLayout, products: cute.Fragment, statistics: Statistics, step: Step, by_key: bool
    ) -> tuple[cute.Fragment, cute.Fragment]:
        """P, and what dP - delta is multiplied by: P times the slope of the score function."""
        scores, slopes = self.scores(tv_layout, products, step, by_key)
        exponents = self.masked(tv_layout, statistics.exponents(scores, self.unit * LOG2_E), step, by_key)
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
        self.count = ctm.where(problem.keys > 0, last + 1 - first, 0)
        self.first = Step(batch, head, head // problem.group, tile, first)

    def after(self, step: Step) -> Step:
        first = self.first
        return Step(first.batch, first.head, first.kv_head, first.query_tile, step.key_tile + 1)


class Place(NamedTuple):
    tile: ctm.Index
    head: ctm.Index
    batch: ctm.Index


class Order:
    """What each of `count` tickets stands for: a tile of keys if `by_key`, and else of queries.

    Under a causal mask, the longest sweeps come first. `packing` lists tiles of `PASS_ROWS`, and has its own choice of
    how many heads go `together`. Then a ticket may stand for nothing, and its tile is negative.
    """

    def __init__(
        self, problem: GradientProblem, packing: Packing | None, by_key: bool, together: ctm.Index = 1
    ) -> None:
        self.problem, self.packing, self.by_key, self.together = problem, packing, by_key, together
        self.heads, tokens = (problem.kv_heads, problem.keys) if by_key else (problem.heads, problem.queries)
        self.rows = problem.tile[by_key]
        self.tiles, self.parts = ctm.on_host(cute.ceil_div(tokens, self.rows)), PASS_ROWS // self.rows
        self.kind: type[Place | Slot] = Place if packing is None else Slot
        self.count: ctm.Index = ctm.on_host(
            problem.batches * self.heads * self.tiles if packing is None else packing.tickets(self.heads) * self.parts
        )

    def at(self, ticket: ctm.Index) -> Place | Slot:
        if self.packing is None:
            flat_head, tile = in_bands(ticket, self.problem.batches * self.heads, self.tiles, self.together)
            batch, head = divmod(flat_head, max(self.heads, 1))
            return Place(
                ctm.where(ticket < self.count, tile if self.by_key else self.tiles - 1 - tile, -1), head, batch
            )
        slot = self.packing.slot(ticket // self.parts, self.heads, last_first=not self.by_key)
        tile = slot.tile * self.parts + ticket % self.parts
        return slot._replace(tile=ctm.where(tile * self.rows < (slot.keys if self.by_key else slot.queries), tile, -1))

    def sweep(self, place: Place | Slot) -> tuple[GradientProblem, Sweep]:
        """With the problem of its sequence."""
        problem, batch = (
            (self.problem, place.batch) if isinstance(place, Place) else (self.problem.within(place.sequence), 0)
        )
        return problem, (KeySweep if self.by_key else QuerySweep)(problem, batch, place.head, max(place.tile, 0))


class Pass:
    """A launch that needs no sum across CTAs: for dk and dv if `by_key`, and else for dq. It sets the grid.

    Both are one algorithm. A CTA holds two tiles of `rows` tokens, (k, v) or (q, d_out), and the other two stream by,
    `columns` tokens at a time. The first of each pair give the scores, and the second dP. Heads of over `width`
    are shared among CTAs that each find all the scores, and so many columns of the gradients.
    """

    def __init__(
        self,
        operands: Operands,
        statistics: cute.Tensor,
        scoring: Scoring,
        head_dim: int,
        tile: tuple[int, int],
        by_key: bool,
        packing: Packing | None,
        width: int = 128,
    ) -> None:
        """`tile` is (rows, columns). With a `packing`, it waits for the previous kernel."""
        self.by_key, self.width = by_key, min(head_dim, width)
        whole = GradientProblem(operands, statistics, scoring, head_dim, tile[::-1] if by_key else tile)
        order = Order(whole, packing, by_key)
        ctm.launch_with(grid=(order.count, head_dim // self.width))
        if packing is not None:
            cute.follow_previous_kernel()
        place = order.at(ctm.block.index(0))
        self.is_idle: ctm.Condition = packing is not None and place.tile < 0
        self.problem, self.sweep = order.sweep(place)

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
