"""Keeps the padding of block scales out of a product, whatever bytes it holds.

TMA fills a tile's data past the end of K with zeros, but it loads a chunk of scales whole, and 0 × NaN is NaN. So a row
of 6 scales has its columns 6 and 7 cleared in shared memory. Rows of padding only reach sums that are never stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ctm_py as ctm
import cute_py as cute
from cute_py.scales import CHUNK

from .blockscaled_tensor import BlockFormat


class ScalePadding:
    """For rows of so many bytes of data, in k-tiles of `count` scales. `k_tile` is the one with padding, or else -1."""

    def __init__(self, row_bytes: Any, form: BlockFormat, count: int) -> None:
        scales = cute.ceil_div(row_bytes, form.scaling.block // form.per_byte)
        self.k_tile = ctm.on_host(ctm.Int32(ctm.where(scales % CHUNK[1] == 0, -1, scales // count)))
        self.first_column = ctm.on_host(ctm.Int32(scales % count))

    def clear(self, tiles: Sequence[cute.TensorMut], threads: int, ranks: Sequence[Any] = ()) -> None:
        """Of that k-tile, in this block or in the blocks `ranks`. The caller orders the writes before the reads."""
        for column in ctm.runtime_range(self.first_column, self.first_column + -self.first_column % CHUNK[1], unroll=1):
            for tile in tiles:
                zero = ctm.Uint8(0).bitcast(tile.dtype)
                for row in ctm.runtime_range(ctm.thread.index() % threads, tile[:, 0].size, threads, unroll=1):
                    if not ranks:
                        tile[row, column] = zero
                    for rank in ranks:
                        ctm.cluster.store(tile, (row, column), zero, rank)
