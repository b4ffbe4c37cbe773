"""Takes tokens to their experts' rows, and back.

Each of a token's k choices is a pair, numbered token · k + slot. A stable counting sort by expert gives each pair its
row, so the rows, and with them the bits of a weight's gradient, are the same in every run:

    indices   [1 0] [2 1]
    places    [1 0] [3 2]     offsets   1 3 4
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import ctm_py as ctm
import cute_py as cute
from cute_py import host

_THREADS, _WARP = 256, ctm.warp.SIZE
_FEW_PAIRS = 1024  # which one launch sorts, by comparing each with all
_MOST_PAIRS = 1 << 30
_LOADS_IN_FLIGHT = 4


@dataclass(frozen=True)
class Moves:
    """A pair's row goes to `places`. That row of `tokens` gets its token, and of each copy the token's row."""

    places: cute.TensorMut
    tokens: cute.TensorMut
    sources: tuple[cute.Tensor, ...]
    copies: tuple[cute.TensorMut, ...]

    def send(self, pair: ctm.Index, k: ctm.Index, row: ctm.Index, threads: int) -> None:
        """So many threads call it together."""
        token = pair // max(k, 1)
        if ctm.thread.index() % threads == 0:
            self.places[pair], self.tokens[row] = row, token
        for source, copy in zip(self.sources, self.copies, strict=True):
            vector = cute.vector_size(source.dtype)
            step, rows = (
                threads * vector * _LOADS_IN_FLIGHT,
                (source.require_multiple(vector), copy.require_multiple(vector)),
            )
            for part in ctm.runtime_range(cute.ceil_div(source.shape[1], step), unroll=1):
                tiles = rows[0][token, :].local_tile(step, part), rows[1][row, :].local_tile(step, part)
                cute.cooperative_copy(*tiles, threads)


def _expert_of(indices: cute.Tensor, pair: ctm.Index, experts: ctm.Index) -> ctm.Int32:
    """For a pair past the last, the number of experts."""
    expert = ctm.Int32(experts)
    if pair < indices.size:
        chosen = indices[divmod(pair, max(indices.shape[1], 1))]
        assert 0 <= chosen < experts, "`indices` must be from 0 to the number of experts, less 1"
        expert = ctm.Int32(chosen)
    return expert


@ctm.kernel(block=_THREADS)
def sort_few_kernel(indices: cute.Tensor, offsets: cute.TensorMut, moves: Moves) -> None:
    """A block counts the pairs that come before one pair, or before the end of one expert."""
    pairs, experts = ctm.Int32(indices.size), ctm.Int32(offsets.size)
    ctm.require(indices.size <= _FEW_PAIRS, f"this sorts up to {_FEW_PAIRS} pairs")
    ctm.launch_with(grid=pairs + experts)
    cute.follow_previous_kernel()

    def key(pair: ctm.Index) -> ctm.Scalar:
        return _expert_of(indices, pair, experts) * _FEW_PAIRS + pair

    own = ctm.block.index()
    limit = key(own) if own < pairs else (own - pairs + 1) * _FEW_PAIRS
    before = ctm.Int32(0)
    for pair in range(ctm.thread.index(), pairs, _THREADS):
        before += key(pair) < limit
    row = cute.block_reduce(before)
    if own < pairs:
        moves.send(own, indices.shape[1], row, _THREADS)
    elif ctm.thread.index() == 0:
        offsets[own - pairs] = row


@ctm.kernel(block=_THREADS)
def count_kernel(indices: cute.Tensor, ends: cute.TensorMut, ranks: cute.TensorMut) -> None:
    """A block takes a chunk of pairs. `ends[expert, chunk]` counts those of that expert or an earlier one.

    A pair's rank counts the earlier ones of its chunk and expert.
    """
    ctm.launch_with(grid=ends.shape[1])
    chunk, thread = ctm.block.index(), ctm.thread.index()
    pair, chosen = chunk * _THREADS + thread, cute.shared_tensor(ctm.Int32, _THREADS)
    cute.follow_previous_kernel()
    chosen[thread] = own = _expert_of(indices, pair, ends.shape[0])
    ctm.block.sync()

    def count(holds: Callable[[cute.Fragment, cute.Fragment], cute.Fragment]) -> ctm.Scalar:
        total = ctm.Int32(0)
        for part in ctm.runtime_range(_THREADS // 16, unroll=1):
            others = chosen.local_tile(16, part)
            total += holds(others.load(), others.coordinates().load()[0]).to(ctm.Int32).sum()
        return total

    rank = count(lambda experts, threads: (experts == own) & (threads < thread))
    if pair < indices.size:
        ranks[pair] = rank
    for expert in range(thread, ends.shape[0], _THREADS):
        ends[expert, chunk] = count(lambda experts, threads: experts <= expert)  # noqa: B023  (called at once)


@ctm.kernel(block=_THREADS)
def scan_kernel(ends: cute.Tensor, firsts: cute.TensorMut, offsets: cute.TensorMut) -> None:
    """A block takes an expert. `firsts[expert, chunk]` is the row of that chunk's first pair for it."""
    ctm.launch_with(grid=ends.shape[0])
    expert, thread, chunks = ctm.block.index(), ctm.thread.index(), ends.shape[1]
    cute.follow_previous_kernel()

    def before(chunk: ctm.Index) -> ctm.Scalar:
        return ends[expert - 1, chunk] if expert > 0 else ctm.Int32(0)

    earlier = ctm.Int32(0)
    for other in range(thread, chunks, _THREADS):
        earlier += before(other)
    row: ctm.Index = cute.block_reduce(earlier)
    for first in range(0, chunks, _THREADS):
        chunk = first + thread
        count = ends[expert, chunk] - before(chunk) if chunk < chunks else 0
        own, row = cute.block_scan(count, exclusive=True, initial=row, with_total=True)
        if chunk < chunks:
            firsts[expert, chunk] = own
    if thread == 0:
        offsets[expert] = row


@ctm.kernel(block=_THREADS)
def place_kernel(indices: cute.Tensor, firsts: cute.Tensor, ranks: cute.Tensor, moves: Moves) -> None:
    """A warp takes a pair."""
    ctm.launch_with(grid=cute.ceil_div(indices.size, _THREADS // _WARP))
    pair = ctm.block.index() * (_THREADS // _WARP) + ctm.warp.index()
    cute.follow_previous_kernel()
    if pair < indices.size:
        row = firsts[_expert_of(indices, pair, firsts.shape[0]), pair // _THREADS] + ranks[pair]
        moves.send(pair, indices.shape[1], row, _WARP)


@ctm.kernel(block=_THREADS)
def combine_kernel(
    rows: cute.Tensor,
    places: cute.Tensor,
    weights: cute.Tensor | None,
    residual: cute.Tensor | None,
    out: cute.TensorMut,
) -> None:
    """out[token] = the sum of its rows times their weights, slot by slot in f32, plus the residual."""
    vector = cute.vector_size(rows.dtype)
    ctm.require(out.shape[1] % vector == 0, f"the rows must be a multiple of {vector} long")
    vectors = ctm.on_host(out.shape[1] // vector)
    ctm.launch_with(grid=cute.ceil_div(ctm.Int64(out.shape[0]) * vectors, _THREADS))
    token, column = divmod(ctm.thread.index_1d(), max(vectors, 1))
    cute.follow_previous_kernel()
    if token < out.shape[0]:
        total = cute.full((vector,), 0, ctm.Float32)
        for slot in ctm.runtime_range(places.shape[1], unroll=_LOADS_IN_FLIGHT):
            values = rows[places[token, slot], :].local_tile((vector,), (column,)).load().to(ctm.Float32)
            total += values if weights is None else values * ctm.Float32(weights[token, slot])
        if residual is not None:
            total += residual[token, :].local_tile((vector,), (column,)).load().to(ctm.Float32)
        out[token, :].local_tile((vector,), (column,)).store(total)


class Sorted(NamedTuple):
    offsets: ctm.ArrayView  # the end of each expert's rows
    places: ctm.ArrayView  # each pair's row, as (tokens, k)
    tokens: ctm.ArrayView  # each row's token
    copies: list[ctm.ArrayView]  # each source, with a row for each pair


def sort_by_expert(
    indices: ctm.ArrayView, experts: int, sources: list[ctm.ArrayView], options: ctm.LaunchOptions
) -> Sorted:
    """`indices` is (tokens, k), and each of `sources` has a row for each token."""
    if (pairs := indices.size) > _MOST_PAIRS:
        raise ctm.LaunchError(f"there may be up to 2^30 choices of an expert, not {pairs}")

    def integers(*shape: int) -> Any:
        return host.scratch(shape, ctm.Int32, like=indices)

    offsets, places, tokens = integers(experts), integers(pairs), integers(pairs)
    copies: Any = tuple(host.scratch((pairs, view.shape[1]), view.dtype, like=view) for view in sources)
    moves = Moves(places, tokens, tuple[Any, ...](sources), copies)
    if pairs <= _FEW_PAIRS:
        sort_few_kernel.launch(indices, offsets, moves, **options)
    else:
        chunks = cute.ceil_div(pairs, _THREADS)
        ends, firsts, ranks = integers(experts, chunks), integers(experts, chunks), integers(pairs)
        count_kernel.launch(indices, ends, ranks, **options)
        scan_kernel.launch(ends, firsts, offsets, **options)
        place_kernel.launch(indices, firsts, ranks, moves, **options)
    return Sorted(offsets, places.with_layout(indices.shape, (indices.shape[1], 1)), tokens, list(copies))
