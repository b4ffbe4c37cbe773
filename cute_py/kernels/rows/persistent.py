"""For a kernel that also sums down the columns: a fixed number of workers, each of which takes many rows.

A worker is a cluster, and takes a group of rows at a time, one for each of its teams. A thread has the same columns in
all its rows, so it sums them alone. With 3 workers:

    group     0 1 2 3 4 5 6 7
    worker    0 1 2 0 1 2 0 1      each leaves one row of partial sums, and `add_partials` adds the three

No atomic takes part, so every run adds in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import ctm_py as ctm
import cute_py as cute

from .row import Row, RowConfig, RowTile

Values = Callable[[RowTile], cute.Fragment]

RESIDENT_THREADS = 512  # on each SM, which leaves each of them 128 registers
_COLUMNS, _LANES = 32, 32  # of a block of `add_partials`


def _per_thread(config: RowConfig) -> cute.TensorMut:
    """A tile in f32 for each thread, as (width, thread, vectors). Neighbouring threads have neighbouring 16 bytes."""
    run = min(config.width, cute.vector_size(ctm.Float32))
    step = run * config.block
    shape = (run, config.width // run), config.block, config.vectors
    return cute.shared_tensor(ctm.Float32, cute.Layout(shape, ((1, step), run, config.width * config.block)))


def _packed(values: cute.Fragment) -> cute.Fragment:
    """A loop would carry each 16-bit number in a register of its own."""
    return values.reshape(len(values)).recast(ctm.Uint32)


class PersistentRows:
    """All the rows of `shape`. It sets the kernel's block, cluster and grid, and waits for the kernel before."""

    def __init__(self, config: RowConfig, shape: tuple[ctm.Index, ...], workers: ctm.Index) -> None:
        if config.peeled or config.kept > 1:
            raise ctm.KernelError("persistent rows are not peeled, and keep at most one tile")
        self.config, self.shape, self.workers = config, shape, workers
        ctm.require(workers > 0, "there must be a worker")
        ctm.launch_with(
            block=config.block,
            cluster=config.blocks,
            grid=workers * config.blocks,
            min_resident_blocks=max(RESIDENT_THREADS // config.block, 1),
        )
        Row.require_length(config, shape[-1])
        cute.follow_previous_kernel()

    def keep(self, line: cute.Tensor) -> Values:
        """For a line that every row reads, such as a weight. It stays in shared memory, which spares the registers."""
        config = self.config
        if not config.kept:
            return lambda tile: tile.load(line).to(ctm.Float32)
        mine = _per_thread(config)[None, ctm.thread.index(), None]
        for tile in Row(config, (config.teams, self.shape[-1]), group=0):
            mine.store(tile.load(line))
        return lambda tile: mine.load().reshape(tile.columns.shape)

    def each(self, action: Callable[..., None], *tensors: cute.Tensor) -> None:
        """`action(row, *values)` for each of this thread's rows, with each tensor's `Values` as `Row.keep` gives them.

        A row that fits the registers is loaded while the one before is worked on.
        """
        groups, first = cute.ceil_div(math.prod(self.shape[:-1]), self.config.teams), ctm.cluster.index()

        def load(group: ctm.Index) -> tuple[cute.Fragment, ...]:
            row = Row(self.config, self.shape, group=group)
            for tensor in tensors:
                row.prefetch_ahead(tensor)
            return tuple(_packed(tile.load(row.of(tensor))) for tensor in tensors for tile in row)

        def in_f32(words: cute.Fragment, tensor: cute.Tensor) -> Values:
            return lambda tile: words.recast(tensor.dtype).reshape(tile.columns.shape).to(ctm.Float32)

        ahead = load(first) if self.config.kept else ()
        for group in ctm.runtime_range(first, groups, self.workers, unroll=1):
            row = Row(self.config, self.shape, group=group)
            if self.config.kept:
                loaded, ahead = ahead, load(group + self.workers)
                action(row, *map(in_f32, loaded, tensors))
            else:
                action(row, *[row.keep(tensor) for tensor in tensors])


class ColumnSums:
    """This worker's row of `partials`, in f32. It stays in registers until `finish`, if the rows do."""

    def __init__(self, rows: PersistentRows, partials: cute.TensorMut) -> None:
        ctm.require_tensor(partials, shape=(rows.workers, rows.shape[-1]), dtype=ctm.Float32)
        config = self.config = rows.config
        if config.teams > 1 and not config.kept:
            raise ctm.KernelError("teams that share a block must keep their rows to sum the columns")
        self._line = partials[ctm.cluster.index(), None]
        self._columns = Row(config, rows.shape[-1:], group=0)  # one row, which goes to the first team
        self._sums = cute.in_registers(cute.full((config.width, config.vectors), 0, ctm.Float32))
        if not config.kept:
            self._columns.each(lambda tile: tile.store(self._line, self._sums.load()))

    def add(self, tile: RowTile, values: cute.Fragment, factors: cute.Fragment | float = 1.0) -> None:
        """Adds `values * factors`, which must be zero in a team that has no row."""
        if self.config.kept:
            self._sums.store(cute.apply(ctm.math.fma, values, factors, self._sums.load()))
        else:
            tile.store(self._line, cute.apply(ctm.math.fma, values, factors, tile.load(self._line)))

    def finish(self) -> None:
        if self.config.kept:
            sums = self._sums.load() if self.config.teams == 1 else self._sums_of_all_teams()
            self._columns.each(lambda tile: tile.store(self._line, sums))

    def _sums_of_all_teams(self) -> cute.Fragment:
        config, sums = self.config, self._sums.load()
        shared = _per_thread(config)
        shared[None, ctm.thread.index(), None].store(sums)
        ctm.block.sync()
        if ctm.thread.index() < config.threads:
            for team in range(1, config.teams):
                sums += shared[None, team * config.threads + ctm.thread.index(), None].load().reshape(sums.shape)
        return sums


@ctm.kernel(block=_COLUMNS * _LANES)
def add_partials(partials: cute.Tensor, out: cute.TensorMut) -> None:
    """The sum of each column. A warp reads a cache line of each of its rows, and then adds up one column."""
    ctm.require_tensor(out, shape=partials.shape[1:])
    ctm.launch_with(grid=cute.ceil_div(out.size, _COLUMNS))
    warp, lane = divmod(ctm.thread.index(), _COLUMNS)
    first = ctm.block.index() * _COLUMNS
    sums = cute.shared_tensor(ctm.Float32, cute.Layout((_LANES, _COLUMNS), (_COLUMNS + 1, 1)))

    cute.follow_previous_kernel()
    total: ctm.Scalar = ctm.Float32(0)
    if first + lane < out.size:
        for worker in ctm.runtime_range(warp, partials.shape[0], _LANES, unroll=8):
            total += partials[worker, first + lane]
    sums[warp, lane] = total
    ctm.block.sync()
    total = cute.warp_reduce(sums[lane, warp])
    if lane == 0 and first + warp < out.size:
        out[first + warp] = total
