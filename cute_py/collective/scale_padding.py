"""Keeps the padding of block scales out of a product, whatever bytes it holds.

TMA fills a tile's data past the end of K with zeros, but it loads a chunk of scales whole, and 0 × NaN is NaN. So a row
of 6 scales has its columns 6 and 7 cleared in shared memory. Rows of padding only reach results that are never stored.
"""

from __future__ import annotations

from collections.abc import Sequence

import ctm_py as ctm

from ..mma.scales import CHUNK
from ..pipeline.rings import Stage


@ctm.traced
class ScalePadding:
    """For rows of so many `scales`, in k-tiles of `count`. `k_tile` is the one with padding, or else -1."""

    def __init__(self, scales: int | ctm.Scalar, count: int, operands: Sequence[str]) -> None:
        self.operands = operands
        self.k_tile = ctm.on_host(ctm.Int32(ctm.where(scales % CHUNK[1] == 0, -1, scales // count)))
        self.first_column = ctm.on_host(ctm.Int32(scales % count))

    def clear(self, stage: Stage, threads: int, ranks: Sequence[ctm.Scalar] = ()) -> None:
        """Of that k-tile, in this block or in the blocks `ranks`. The caller orders the writes before the reads."""
        for column in ctm.runtime_range(self.first_column, self.first_column + -self.first_column % CHUNK[1], unroll=1):
            for tile in [stage[f"{name}_scales"] for name in self.operands]:
                zero = ctm.Uint8(0).bitcast(tile.dtype)
                for row in ctm.runtime_range(ctm.thread.index() % threads, tile[:, 0].size, threads, unroll=1):
                    if not ranks:
                        tile[row, column] = zero
                    for rank in ranks:
                        ctm.cluster.store(tile, (row, column), zero, rank)
