"""Which tiles each block of a persistent kernel works on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import ctm_py as ctm
import cute_layout as cl
from ctm_py import Index
from cute_layout.hints import IntOrTuple

_MOST_TILES = 1 << 30


@ctm.traced
class PersistentTiles:
    """`for m, n in tiles` visits this block's tiles of a matrix, and all blocks together visit each exactly once.

    Tiles are taken column by column within bands of `band` tile rows, so that the blocks in flight share operands in
    the L2 cache. The blocks of a cluster take neighbouring tiles in step, so some may get one beyond the edge. With
    `batches`, the items are (m, n, batch).
    """

    def __init__(
        self,
        shape: Sequence[Index],
        tile: tuple[Index, Index],
        cluster: tuple[int, int] = (1, 1),
        band: int = 16,
        batches: Index | None = None,
    ) -> None:
        self.tile, self.cluster, self.batches = tile, cluster, batches
        self.band = max(band // cluster[0], 1)
        rows, columns = (cl.ceil_div(shape[axis], tile[axis] * cluster[axis]) for axis in (0, 1))
        count = ctm.Int64(rows) * columns * (1 if batches is None else batches)
        ctm.require(count <= _MOST_TILES, f"there are more than {_MOST_TILES} tiles")
        self.rows, self.columns, self.count = (
            ctm.on_host(ctm.Int32(max(min(ctm.Int64(number), _MOST_TILES), 0))) for number in (rows, columns, count)
        )

    def grid(self) -> Index:
        """As many blocks as can run at once, and no more than have work."""
        blocks = cl.size(self.cluster)
        return min(self.count, ctm.resident_blocks() // blocks) * blocks

    def tile_at(self, position: Index) -> IntOrTuple:
        batch = 0
        if isinstance(self.batches, ctm.Scalar) or self.batches not in (None, 1):
            batch, position = divmod(position, max(self.rows * self.columns, 1))
        band, within = divmod(position, max(self.band * self.columns, 1))
        first_row = band * self.band
        column, row = divmod(within, max(min(self.band, self.rows - first_row), 1))
        column = ctm.where(band % 2, self.columns - 1 - column, column)  # a band starts where the last one ended
        inner_row, inner_column = cl.idx2crd(ctm.cluster.rank() % cl.size(self.cluster), self.cluster)
        tile = (first_row + row) * self.cluster[0] + inner_row, column * self.cluster[1] + inner_column
        return cast(IntOrTuple, tile if self.batches is None else (*tile, batch))

    def __iter__(self) -> ctm.Range[IntOrTuple]:
        blocks = cl.size(self.cluster)
        if blocks != ctm.cluster.size():
            raise ctm.KernelError(f"the kernel's cluster has {ctm.cluster.size()} blocks, which is not {self.cluster}")
        first, step = ctm.block.index() // blocks, min(max(ctm.grid.size() // blocks, 1), _MOST_TILES - 1)
        return ctm.runtime_range(first, self.count, step, unroll=1).map(self.tile_at)
