"""Where the workers of an even division leave their parts of split sequences, and the kernel that merges those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ctm_py as ctm
import cute_py as cute
from cute_py import host

from ..flash_attention.softmax import NO_MAX, RowMax, normalizer
from .cache import VECTOR, check_pages
from .division import EvenDivision, Segment

STATE = 4  # floats of a part's softmax: two of `row_max`, `row_sum`, and one that fills the vector
_RECORD = 4  # integers: a sequence, its first worker, how many share it, and one that fills the vector
_THREADS = 256
_PARTS_IN_FLIGHT = 4  # of each thread


@dataclass(frozen=True)
class Parts:
    """A kernel's argument. `values` is (slots, queries, heads, head size), with two slots for each worker.

    `states` has `STATE` for the head size, since a large log-sum-exp is too coarse to weigh a part by. `records` lists
    what to merge: it has a row for each sequence or, if those are fewer, for each worker.
    """

    values: cute.TensorMut
    states: cute.TensorMut
    records: cute.TensorMut

    @staticmethod
    def scratch(workers: int, shape: tuple[int, ...], like: ctm.ArrayView) -> Parts:
        """For a result of (batch, queries, heads, head size)."""
        batches, *rows, head_dim = shape
        made: Any = [host.scratch((2 * workers, *rows, last), ctm.Float32, like) for last in (head_dim, STATE)]
        records: Any = host.scratch((min(batches, workers), _RECORD), ctm.Int32, like)
        return Parts(made[0], made[1], records)

    def workers(self, out: cute.Tensor) -> ctm.Index:
        """It also states the contract with the result."""
        workers = ctm.on_host(ctm.Int32(self.values.shape[0] // 2))
        ctm.require_tensor(self.values, dtype=ctm.Float32, shape=(None, *out.shape[1:]))
        ctm.require_tensor(self.states, dtype=ctm.Float32, shape=(*self.values.shape[:3], STATE))
        ctm.require_tensor(self.records, dtype=ctm.Int32, shape=(min(out.shape[0], workers), _RECORD))
        ctm.require(workers > 0, "there must be a worker")
        return workers

    @staticmethod
    def slot(worker: ctm.Index, starts_sequence: ctm.Condition) -> ctm.Index:
        slot: ctm.Index = 2 * worker + ctm.Int32(starts_sequence)
        return slot

    def _write(self, division: EvenDivision, batch: ctm.Index, sharers: ctm.Index) -> None:
        row = ctm.where(self.records.shape[0] < division.batches, division.worker, batch)
        self.records[row, :].local_tile(_RECORD, 0).store(cute.Fragment([batch, division.worker, sharers, sharers]))

    def start_records(self, division: EvenDivision) -> None:
        """One thread of each worker calls it, and then `record` for each of its segments."""
        if self.records.shape[0] < division.batches:
            self._write(division, ctm.Int32(0), ctm.Int32(0))

    def record(self, division: EvenDivision, segment: Segment) -> None:
        if segment.first == 0:
            self._write(division, segment.batch, 1 + segment.later_workers)


def store_state(state: cute.TensorMut, row_max: RowMax, row_sum: ctm.Scalar) -> None:
    state.local_tile(STATE, 0).store(cute.Fragment([*row_max, row_sum, row_sum]))


def by_rows(values: cute.Fragment) -> list[cute.Fragment]:
    """A thread's values in each of its two rows of an accumulator, as `TiledMma.partition_columns` has them."""
    pairs = values.reshape((2, 2, len(values) // 4))
    return [pairs[None, row, None].reshape(len(values) // 2) for row in (0, 1)]


def higher(a: tuple[ctm.Scalar, ...], b: tuple[ctm.Scalar, ...]) -> RowMax:
    return RowMax(*a).replaced(RowMax(*b).minus(RowMax(*a)) > 0, RowMax(*b))


@dataclass(frozen=True)
class UncheckedPages:
    """What a wgmma kernel has read with no check, since a message would slow it. The merge checks it instead."""

    table: cute.Tensor
    lengths: cute.Tensor
    pages: ctm.Int64
    page_size: ctm.Int32


@ctm.kernel(block=_THREADS)
def merge_parts(
    parts: Parts,
    out: cute.TensorMut,
    lse: cute.TensorMut | None,
    log_lanes: ctm.Int32,
    head_dim: ctm.Const[int],
    unchecked: UncheckedPages | None = None,
) -> None:
    """Weighs each part by its share of the softmax's sum. 2 ** `log_lanes` lanes share the parts of one vector."""
    out, (_, queries, heads, columns) = out.require_multiple(VECTOR), out.shape
    parts.workers(out)
    if lse is not None:
        ctm.require_tensor(lse, shape=out.shape[:3])
    ctm.require(columns <= head_dim, f"the head size is at most {head_dim}")
    ctm.require((log_lanes >= 0) & (log_lanes <= 5), "1 to 32 lanes share a vector")
    log_lanes, exp2 = ctm.Int32(min(max(log_lanes, 0), 5)), ctm.math.fast.exp2
    lanes, rows, vectors = 1 << log_lanes, ctm.on_host(ctm.Int32(queries * heads)), head_dim // VECTOR
    ctm.launch_with(grid=(cute.ceil_div(ctm.Int64(rows) * vectors * lanes, _THREADS), parts.records.shape[0]))
    thread = ctm.block.index(0) * _THREADS + ctm.thread.index()
    lane, (row, vector) = thread & lanes - 1, divmod(thread >> log_lanes, vectors)
    query, head = divmod(row, max(ctm.Int32(heads), 1))
    inside = (row < rows) & (vector * VECTOR < columns)
    cute.follow_previous_kernel()

    batch, worker, count, _ = parts.records[ctm.block.index(1), :].local_tile(_RECORD, 0).load()
    if unchecked is not None:
        check_pages(unchecked.table, unchecked.lengths, unchecked.pages, unchecked.page_size)
    if count < 2:
        return

    def load(tensor: cute.Tensor, part: ctm.Index, width: int, index: ctm.Index, other: Any) -> cute.Fragment:
        line = tensor[Parts.slot(worker + part, part == 0), query, head, :]
        return line.local_tile(width, index).load(inside & (part < count), other)

    row_max, no_state = RowMax(*map(ctm.Float32, NO_MAX)), cute.Fragment(map(ctm.Float32, (*NO_MAX, 0, 0)))
    row_sum, acc = ctm.Float32(0), cute.full(VECTOR, 0, ctm.Float32)
    for first in ctm.runtime_range(0, count, _PARTS_IN_FLIGHT * lanes, unroll=1):
        own = [first + step * lanes + lane for step in ctm.static_range(_PARTS_IN_FLIGHT)]
        loaded = [(load(parts.states, at, STATE, 0, no_state), load(parts.values, at, VECTOR, vector, 0)) for at in own]
        for (half, rest, part_sum, _), part in loaded:
            highest = higher(row_max, (half, rest))
            old, new = exp2(row_max.minus(highest)), exp2(RowMax(half, rest).minus(highest)) * part_sum
            row_max, row_sum, acc = highest, row_sum * old + new, acc * old + part.reshape(acc.shape) * new
    for level in ctm.runtime_range(log_lanes, unroll=1):
        highest = higher(row_max, tuple(ctm.warp.shuffle_xor(own, 1 << level) for own in row_max))
        share = exp2(row_max.minus(highest))
        row_max, row_sum, acc = highest, row_sum * share, acc * share
        row_sum, acc = row_sum + ctm.warp.shuffle_xor(row_sum, 1 << level), acc + ctm.warp.shuffle_xor(acc, 1 << level)
    if inside & (lane == 0):
        out[batch, query, head, :].local_tile(VECTOR, vector).store(acc * normalizer(row_sum))
        if lse is not None and vector == 0:
            lse[batch, query, head] = row_max.log_sum(row_sum)


def merging_lanes(workers: int, batches: int) -> int:
    """The `log_lanes` with which a sequence of the average length takes one round of loads."""
    return next((n for n in range(5) if workers <= (batches << n) * (_PARTS_IN_FLIGHT - 1)), 5)
