"""The grouped GEMMs of every target: with the groups along the rows, and with them along K."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ctm_py as ctm
import cute_py as cute

from ..matmul.config import Fusion
from ..matmul.kernel import fused_epilogue
from .config import GroupedConfig

_THREADS = 128


@dataclass(frozen=True)
class GroupedOperands:
    """`a` is (rows, K), and each of `bs` is (groups, N, K).

    With `indices`, the rows are `a[indices]`. Another format is a subclass, with its scales among `extras`.
    Fields that it adds are compile-time constants.
    """

    a: cute.Tensor
    bs: tuple[cute.Tensor, ...]
    extras: tuple[cute.Tensor, ...] = ()
    indices: cute.Tensor | None = None

    @property
    def rows(self) -> cute.Tensor | cute.GatheredRows:
        return self.a if self.indices is None else cute.GatheredRows(self.a, self.indices)

    def require_shapes(self, rows: ctm.Index, groups: ctm.Index) -> None:
        ctm.require(self.rows.shape[0] == rows, "the result must have a row for each of `a`, or of the indices")
        ctm.require(self.a.shape[1] > 0, "K must not be 0")
        for b in self.bs:
            ctm.require_tensor(b, shape=(groups, self.bs[0].shape[1], self.a.shape[1]))

    def mainloop(self, **options: Any) -> cute.Mainloop:
        return cute.Mainloop(self.rows, *(b[0, :, :] for b in self.bs), **options)

    def k_tiles(self, mainloop: cute.Mainloop) -> ctm.Index:
        count: ctm.Index = cute.ceil_div(self.a.shape[1], mainloop.tile[2])
        return count

    def tile_of_a(self, mainloop: cute.Mainloop, tile: cute.GroupTile, k: ctm.Index) -> Any:
        """It runs on into the next group: those products are never stored, and TMA loads faster than it fills zeros."""
        return mainloop.tile_of_a(self.rows.domain_offset((tile.start, 0)), tile.m, k)

    def fetch(self, mainloop: cute.Mainloop, tile: cute.GroupTile, k: ctm.Index) -> Sequence[cute.Tensor]:
        weights = (mainloop.tile_of_b(b[tile.group, :, :], tile.n, k) for b in self.bs)
        return [self.tile_of_a(mainloop, tile, k), *weights]


@ctm.kernel
def grouped_gemm_kernel(
    operands: GroupedOperands,
    offsets: cute.Tensor,
    c: cute.TensorMut,
    *inputs: cute.Tensor,
    columns: ctm.Int32,
    fusion: ctm.Const[Fusion],
    config: ctm.Const[GroupedConfig],
) -> None:
    """c[start:stop] = a[start:stop] @ b[group].T for each group, through the fusion. c's rows may be padded."""
    operands.require_shapes(c.shape[0], offsets.size)
    mainloop = operands.mainloop(
        tile=config.tile, cluster=config.cluster, stages=config.stages, stream_b=config.stream_b
    )
    epilogue = fused_epilogue(mainloop, c, fusion, inputs, columns)
    tiles = mainloop.grouped_tiles(offsets, c.shape, config.band)
    mainloop.start()
    cute.follow_previous_kernel()
    mainloop.run(tiles, operands.k_tiles(mainloop), lambda tile, k: operands.fetch(mainloop, tile, k), epilogue)


@ctm.kernel
def groups_along_k_kernel(
    a: cute.Tensor, b: cute.Tensor, offsets: cute.Tensor, c: cute.TensorMut, config: ctm.Const[GroupedConfig]
) -> None:
    """c[group] = a[start:stop].T @ b[start:stop], as a weight's gradient is. c's rows may be padded."""
    ctm.require_tensor(b, shape=(a.shape[0], None))
    ctm.require_tensor(c, shape=(offsets.size, a.shape[1], None))
    mainloop = cute.Mainloop(a.T, b.T, tile=config.tile, cluster=config.cluster, stages=config.stages)
    epilogue = mainloop.epilogue(c)
    tiles = mainloop.tiles(c.shape[1:], config.band, batches=offsets.size)

    def with_bounds() -> Iterator[cute.GroupTile]:
        for m, n, group in tiles:
            start, stop = (ctm.Int32(max(min(offsets[at], a.shape[0]), 0)) for at in (max(group - 1, 0), group))
            bounds = ctm.where(group > 0, start, 0), stop
            yield cute.GroupTile(m, n, group, *(max(ctm.warp.uniform(bound), 0) for bound in bounds))

    def k_tiles(tile: cute.GroupTile) -> ctm.Index:
        """An empty group multiplies one of zeros."""
        return ctm.Int32(max(cute.ceil_div(max(tile.stop - tile.start, 0), config.tile[2]), 1))

    def fetch(tile: cute.GroupTile, k: ctm.Index) -> Sequence[cute.Tensor]:
        left, right = (matrix[tile.start : tile.stop].T for matrix in (a, b))
        return mainloop.tile_of_a(left, tile.m, k), mainloop.tile_of_b(right, tile.n, k)

    mainloop.start()
    cute.follow_previous_kernel()
    mainloop.run(with_bounds, k_tiles, fetch, lambda tile, acc: epilogue.store(acc, tile[:3]))


@ctm.kernel(block=_THREADS)
def check_offsets_kernel(offsets: cute.Tensor, rows: ctm.Int64, c: cute.TensorMut | None = None) -> None:
    """It also clears the rows of `c` that are in no group. A message within the GEMM would serialise its wgmmas."""
    ctm.launch_with(grid=1 if c is None else min(cute.ceil_div(rows, 16), ctm.multiprocessors()))
    cute.follow_previous_kernel()
    if ctm.block.index() == 0:
        for group in range(ctm.thread.index(), offsets.size, _THREADS):
            start = 0 if group == 0 else offsets[group - 1]
            assert 0 <= start <= offsets[group] <= rows, "`offsets` must never fall, and must lie within the rows"
    if c is not None:
        vectors = c.require_multiple(cute.vector_size(c.dtype)).zipped_divide((1, cute.vector_size(c.dtype)))
        for row in range(max(min(offsets[-1], rows), 0) + ctm.block.index(), c.shape[0], ctm.grid.size()):
            for vector in range(ctm.thread.index(), vectors.shape[1][1], _THREADS):
                vectors[None, (row, vector)].store(0)
