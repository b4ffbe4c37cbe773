"""Stream-K: the k-tiles of the last tiles are dealt out evenly, so that no SM idles through the last wave.

Five tiles of six k-tiles on four workers, where a worker is a cluster. Each takes its tiles last to first:

    tile      0           1           2           3           4
    worker    0 0 0 0 0 0 0 1 1 1 1 1 1 1 1 2 2 2 2 2 2 2 3 3 3 3 3 3 3 3

So all start near k = 0 and end near the end of K, which keeps them on the same operands in L2. A tile's *owner* is the
worker with its last k-tile. The tile is the owner's accumulator plus those of the workers before it, nearest first.

Nobody waits without limit. The others store their parts in the workspace and count themselves in. The owner polls the
count for a while, and if it stays short, does as they did. Whoever is last adds the parts, in that one order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import ctm_py as ctm
import cute_layout as cl

from ..cooperative.teams import sync_threads
from ..mma.interface import Subtile
from ..tensor.allocation import make_tensor, shared_tensor
from ..tensor.fragment import Fragment, where
from ..tensor.tensor import TensorMut
from .accumulator import Accumulator
from .product import Index
from .schedulers import PersistentTiles
from .split_k import VECTOR, KPart, KSplit, final_subtiles

# A counter is a count under a tag, and any word without the tag stands for 0. So the workspace needs no clearing. The
# last to arrive erases the tag, and no result in f32, f16 or bf16 has it, since part of it is a signalling NaN.
_COUNT_BITS = 12
_TAG = 0x7F93_7D9B_C6A5_1
_COUNTER_FLOATS = 32  # a cache line
_POLLS = 24  # each is a trip to L2
_LOADS_IN_FLIGHT = 64  # floats of one thread


@ctm.traced
class StreamK(KSplit):
    """Whole tiles as `tiles` has them, then the last `split_tiles` over `workers`. `Mainloop.stream_k` makes one."""

    @staticmethod
    def workspace_size(tile: Sequence[int], ctas: int, products: int = 1) -> int:
        """The f32 elements that so many CTAs need. Each has a counter, and room for two accumulators."""
        return ctas * (_COUNTER_FLOATS + 2 * tile[0] * tile[1] * products)

    @staticmethod
    def can_split(k_tiles: Index, workers: Index) -> bool | ctm.Bool:
        """Whether the k-tiles of all split tiles together, and the workers, are few enough for 32-bit arithmetic."""
        return workers < 1 << _COUNT_BITS and k_tiles * (workers + 1) < 1 << 31

    def __init__(
        self,
        tiles: PersistentTiles,
        k_tiles: Index,
        shape: Sequence[int],
        threads: int,
        workspace: TensorMut,
        split_tiles: Index | None = None,
        workers: Index | None = None,
    ) -> None:
        flat = isinstance(workspace, TensorMut) and workspace.rank == 1 and workspace.space == "global"
        if not flat or workspace.dtype is not ctm.Float32:
            raise ctm.KernelError(f"stream-K's workspace is a vector of f32, as a cute.TensorMut, not {workspace!r}")
        self.tiles, self._blocks = tiles, cl.size(tiles.cluster)
        self._columns, self._threads, self._size = shape[1], threads, math.prod(shape)
        self._record = self.workspace_size((self._size, 1), 1)
        self._resident = max(ctm.resident_blocks() // self._blocks, 1)
        workers = self._resident if workers is None else workers
        if split_tiles is None:  # the last wave if it is not full, and the one before, so that few tiles have 3 parts
            rest = tiles.count % max(workers, 1)
            split_tiles = min(rest + min(rest, 1) * workers, tiles.count)
        ctm.require(0 <= split_tiles <= tiles.count, "stream-K cannot split more tiles than there are")
        ctm.require(workers >= min(split_tiles, 1), "stream-K needs a worker for the tiles that it splits")
        steps = ctm.Int64(split_tiles) * k_tiles
        workers = min(ctm.Int64(workers), steps)
        fits = self.can_split(steps, workers)
        ctm.require(fits, "stream-K takes under 4,096 workers, and under 2³¹ for them times the k-tiles that it splits")
        roomy = workspace.size >= workers * self._blocks * self._record and (workspace.stride[0] == 1 or workers == 0)
        ctm.require(roomy, f"`{workspace.name}` must be contiguous, with {self._record} elements for each CTA")

        def on_host(number: Index) -> Index:
            return ctm.on_host(ctm.Int32(max(min(ctm.Int64(number), ctm.Int32.max), 0)))

        self.k_tiles, self.workers, self._steps = max(on_host(k_tiles), 1), on_host(workers), on_host(steps)
        self._whole_tiles = on_host(tiles.count - split_tiles)
        self._workspace = workspace.pointer.require_aligned(4 * VECTOR)
        self._verdicts = shared_tensor(ctm.Int32, 2, alignment=4, name="stream_k.verdicts")

    def grid(self) -> Index:
        return max(min(self._whole_tiles, self._resident), self.workers) * self._blocks

    def _worker_count(self) -> Index:
        return max(min(self.workers, ctm.cluster.count()), 1)

    def _own_steps(self) -> tuple[Index, Index]:
        """This worker's run of the split tiles' k-tiles, as its start and its end."""
        worker, workers = ctm.cluster.index(), self._worker_count()
        return _quotient(worker * self._steps, workers), _quotient((worker + 1) * self._steps, workers)

    def _worker_of(self, step: Index) -> Index:
        return _quotient((step + 1) * self._worker_count() - 1, self._steps)

    def __iter__(self) -> ctm.Range:
        worker, stride, k_tiles = ctm.cluster.index(), ctm.cluster.count(), self.k_tiles
        wholes = _quotient(self._whole_tiles + stride - 1 - worker, stride)
        start: Index = 0
        end = last = parts = start
        if worker < self.workers:
            start, end = self._own_steps()
            last = _quotient(end - 1, k_tiles)
            parts = last - _quotient(start, k_tiles) + 1

        def part_at(index: Index) -> KPart:
            whole, split = index < wholes, last + wholes - index
            first = ctm.where(whole, 0, max(start - split * k_tiles, 0))
            count = ctm.where(whole, k_tiles, min(end - split * k_tiles, k_tiles) - first)
            position = max(ctm.where(whole, worker + index * stride, self._whole_tiles + split), 0)
            return KPart(self.tiles.tile_at(position), first, count, position)

        return ctm.runtime_range(wholes + parts, unroll=1).map(part_at)

    def _record_of(self, worker: Index) -> ctm.Pointer:
        return self._workspace + ctm.Int64(worker * self._blocks + ctm.cluster.rank()) * self._record

    def _counter(self, owner: Index) -> ctm.Pointer:
        return self._record_of(owner).recast(ctm.Uint64)

    def _slot(
        self, worker: Index, owner: Index, subtiles: Sequence[Subtile], used: Sequence[bool | ctm.Bool]
    ) -> list[TensorMut]:
        """Where this thread's values of each subtile lie, with neighbouring threads' vectors side by side.

        One that is not used reads the first again, since a branch around its loads would keep them from overlapping.
        """
        start = self._record_of(worker) + _COUNTER_FLOATS + ctm.Int32(worker == owner) * self._size
        vectors, step = subtiles[0].holders[1].size() // VECTOR, VECTOR * self._threads
        layout, own = cl.Layout((VECTOR, vectors), (1, step)), start + VECTOR * ctm.thread.index()
        return [
            make_tensor(own + ctm.where(is_used, at * vectors * step, 0), layout) for at, is_used in enumerate(used)
        ]

    def begin(self, wait: Callable[[], None]) -> None:
        """Tags the counters of the shared tiles at this worker's two ends, while its first loads are under way."""
        if ctm.cluster.index() < self.workers:
            edge = ctm.where(ctm.thread.index() == 0, *self._own_steps())
            tile = _quotient(edge, self.k_tiles)
            counter = self._counter(self._worker_of((tile + 1) * self.k_tiles - 1))
            wait()
            if (ctm.thread.index() < 2) & (tile * self.k_tiles != edge):
                found = ctm.atomic.load(counter, 0, order="relaxed")
                if found >> _COUNT_BITS != _TAG:  # the swap fails only if another has tagged it since
                    ctm.atomic.compare_and_swap(counter, 0, found, _TAG << _COUNT_BITS)
        ctm.warp.sync()  # in every warp, or ptxas takes them all for divergent, and slows the loop over K

    def _shared_verdict(self, index: int) -> ctm.Bool:
        sync_threads(self._threads)
        return ctm.Bool(ctm.warp.uniform(self._verdicts[index]) != 0)

    def _others_arrive_soon(self, counter: ctm.Pointer, complete: ctm.Scalar) -> ctm.Bool:
        if ctm.thread.index() == 0:
            arrived = ctm.Bool(False)
            for _ in ctm.runtime_range(_POLLS, unroll=1):
                arrived = ctm.atomic.load(counter, 0) == complete
                if arrived:
                    break
            self._verdicts[0] = ctm.Int32(arrived)
        return self._shared_verdict(0)

    def _arrives_last(self, counter: ctm.Pointer, complete: ctm.Scalar) -> ctm.Bool:
        sync_threads(self._threads)
        if ctm.thread.index() == 0:
            self._verdicts[1] = ctm.Int32(ctm.atomic.add(counter, 0, 1, order="acq_rel") == complete)
        return self._shared_verdict(1)

    def _add_parts(
        self,
        subtiles: Sequence[Subtile],
        used: Sequence[bool | ctm.Bool],
        nearest: Index,
        farthest: Index,
        owner: Index,
    ) -> None:
        at_once = min(max(_LOADS_IN_FLIGHT * self._threads // self._size, 1), 8)
        for top in ctm.runtime_range(nearest, farthest - 1, -at_once, unroll=1):
            slots = [self._slot(max(top - back, farthest), owner, subtiles, used) for back in ctm.static_range(at_once)]
            for index, subtile in enumerate(subtiles):
                total = subtile.values()
                for back, slot in enumerate(slots):
                    added = total + Fragment(slot[index].load(), total.shape)
                    total = where(top - back >= farthest, added, total) if back else added
                subtile.registers.store(total)

    def reduce(self, part: KPart, acc: Accumulator) -> bool | ctm.Bool:
        # Unless ptxas knows that the branch is uniform, and finds the MMA's wait first in it, it serialises the wgmmas.
        finishes = ctm.Bool(ctm.warp.uniform(part.k_tiles) == self.k_tiles)
        if not finishes:
            subtiles = final_subtiles(acc, self._columns)
            used = [acc.covers(subtile.T if acc.swapped else subtile) for subtile in subtiles]
            worker, start = ctm.cluster.index(), (part.position - self._whole_tiles) * self.k_tiles
            farthest, owner = self._worker_of(start), self._worker_of(start + self.k_tiles - 1)
            counter, complete = self._counter(owner), ctm.Uint64(owner - farthest) + (_TAG << _COUNT_BITS)
            nearest = owner - 1
            if worker == owner:
                finishes = self._others_arrive_soon(counter, complete)
            if not finishes:
                for subtile, is_used, place in zip(
                    subtiles, used, self._slot(worker, owner, subtiles, used), strict=True
                ):
                    if is_used:
                        place.store(Fragment(subtile.values(), place.shape))
                    subtile.registers.store(-0.0)  # which leaves the bits of whatever is added to it
                finishes, nearest = self._arrives_last(counter, complete), owner
            if finishes:
                if ctm.thread.index() == 0:
                    ctm.atomic.store(counter, 0, 0, order="relaxed")
                self._add_parts(subtiles, used, nearest, farthest, owner)
        return finishes


def _quotient(dividend: Index, divisor: Index) -> ctm.Scalar:
    """Of numbers that are not negative, which spares the fix-ups of signs."""
    return ctm.Int32(ctm.Uint32(dividend) // ctm.Uint32(divisor))
