"""Which tiles each block of a persistent kernel works on."""

from __future__ import annotations

from typing import Any

import ctm_py as ctm
import cute_layout as cl

__traced__ = True


class PersistentTiles:
    """`for m, n in tiles` visits this block's tiles of a matrix, and all blocks together visit each exactly once.

    Tiles are taken column by column within bands of `band` tile rows, so that the blocks in flight share operands in
    the L2 cache. The blocks of a cluster take neighbouring tiles in step, so some may get one beyond the edge.
    """

    def __init__(self, shape: Any, tile: tuple[int, int], cluster: tuple[int, int] = (1, 1), band: int = 16) -> None:
        self.cluster = cluster
        self.rows = cl.ceil_div(shape[0], tile[0] * cluster[0])
        self.columns = cl.ceil_div(shape[1], tile[1] * cluster[1])
        self.band = max(band // cluster[0], 1)

    @property
    def grid(self) -> Any:
        """As many blocks as can run at once, and no more than have work."""
        wanted, resident = self.rows * self.columns * cl.size(self.cluster), ctm.resident_blocks()
        return ctm.where(wanted < resident, wanted, resident)

    def tile_at(self, position: Any) -> tuple[Any, Any]:
        band, within = divmod(position, max(self.band * self.columns, 1))
        first_row = band * self.band
        column, row = divmod(within, max(min(self.band, self.rows - first_row), 1))
        inner_row, inner_column = cl.idx2crd(ctm.cluster.rank(), self.cluster)
        return (first_row + row) * self.cluster[0] + inner_row, column * self.cluster[1] + inner_column

    def __iter__(self) -> ctm.Range:
        blocks = cl.size(self.cluster)
        if blocks != ctm.cluster.size():
            raise ctm.KernelError(f"the kernel's cluster has {ctm.cluster.size()} blocks, which is not {self.cluster}")
        first, step = ctm.block.index() // blocks, max(ctm.grid.size() // blocks, 1)
        return ctm.runtime_range(first, self.rows * self.columns, step, unroll=1).map(self.tile_at)
