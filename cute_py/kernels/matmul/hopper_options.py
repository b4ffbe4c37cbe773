"""The ways to run a GEMM on Hopper that fit its registers, its shared memory and TMA's boxes."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cute_py import host

from .config import GemmConfig, GemmShape

PerOption: TypeAlias = Any  # a number, or a NumPy array with one for each option

WGMMA_ROWS = 64
K_BLOCK_BYTES = 128  # one row of the widest swizzle
GROUP_ROWS = 2048  # of a rasterisation group
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4))
_MOST_ACC_COLUMNS = {64: 256, 128: 256, 192: 192, 256: 128}  # the widest wgmma whose accumulator fits, by its rows
_OUTSIZE_ACC_COLUMNS = {None: 176, 0: 176, 1: 160}  # of 256 rows, by the `input_axes` of an epilogue that leaves room
_MOST_PROMOTED_ACC_COLUMNS = {64: 192, 128: 192}
_WIDTHS = range(16, 257, 16)
_SWAPPED_HEIGHTS = [rows for rows in range(8, 256, 8) if rows % WGMMA_ROWS]
_STRIP_ROWS, _MOST_STRIPS, _FEWEST_SPARED_ROWS = 32, 11, 16
_MOST_ROWS_OF_STAGE = 320  # where it holds several k-blocks


class Option(NamedTuple):
    """A k-tile is `k_blocks` k-blocks. For the model, each field is an array over many options."""

    rows: PerOption
    columns: PerOption
    k_blocks: PerOption
    cluster_rows: PerOption
    cluster_columns: PerOption
    splits: PerOption

    def config(self, shape: GemmShape) -> GemmConfig:
        tile = (self.rows, self.columns, self.k_blocks * K_BLOCK_BYTES * 8 // shape.bits)
        cluster, group = (self.cluster_rows, self.cluster_columns), GROUP_ROWS // self.rows
        down, across = self.strips(shape)
        return GemmConfig(tile, cluster, None, group, self.splits > 1, shape.promote, strips=(int(down), int(across)))

    def strips(self, shape: GemmShape) -> tuple[PerOption, PerOption]:
        return (
            _strips(shape.m, self.rows, self.cluster_rows, self.cluster_columns, shape.transposed[0]),
            _strips(shape.n, self.columns, self.cluster_columns, self.cluster_rows, shape.transposed[1]),
        )


@host.cached
def _strip_counts(mn_major: bool) -> PerOption:
    """By the CTAs that share a tile, and by its rows over 8: the fewest strips of about `_STRIP_ROWS`, or 1."""

    def count(rows: int, unit: int) -> int:
        counts = [n for n in range(1, _MOST_STRIPS + 1) if rows % (n * unit) == 0] or [1]
        return next((n for n in counts if rows <= n * _STRIP_ROWS), counts[-1])

    return np.array([[count(rows, 64 if mn_major else 8 * max(n, 1)) for rows in range(0, 257, 8)] for n in range(5)])


def _strips(extent: PerOption, rows: PerOption, in_cluster: PerOption, sharers: PerOption, mn_major: bool) -> PerOption:
    """Strips, where they spare TMA enough rows beyond the edge."""
    count = _strip_counts(mn_major)[sharers, rows // 8]
    spared = -extent % (rows * in_cluster) - -extent % (rows // count)
    return np.where((spared >= _FEWEST_SPARED_ROWS) & (extent >= rows // count), count, 1)


@host.cached
def _table(
    products: int, promote: bool, transposed: tuple[bool, bool], may_split: bool, input_axes: int | None
) -> PerOption:
    widest = _MOST_PROMOTED_ACC_COLUMNS if promote else _MOST_ACC_COLUMNS
    has_room = not promote and products == 1 and input_axes in _OUTSIZE_ACC_COLUMNS
    upright = {**widest, 256: _OUTSIZE_ACC_COLUMNS[input_axes]} if has_room else widest
    swapped = upright if input_axes is None else widest
    tiles = [(rows, n) for rows, most in upright.items() for n in _WIDTHS if n * products <= most]
    tiles += [(m, columns) for columns, most in swapped.items() for m in _SWAPPED_HEIGHTS if m * products <= most]

    def suits(tile: tuple[int, int], k_blocks: int, cluster: tuple[int, int]) -> bool:
        shallow_enough = k_blocks == 1 or (
            not promote and (tile[0] + tile[1] * products) * k_blocks <= _MOST_ROWS_OF_STAGE
        )
        small_enough = cluster[0] * cluster[1] <= 2 or tile[0] * tile[1] * products <= 128 * 128
        # A CTA's share of a multicast is whole groups of 8 rows. A transposed operand's rows fill the swizzle.
        sides = zip(tile, cluster[::-1], transposed, strict=True)
        whole = all(
            side % 64 == 0 if mn_major else side // 8 * k_blocks % shares == 0 for side, shares, mn_major in sides
        )
        return shallow_enough and small_enough and whole

    kernels = [option for option in itertools.product(tiles, (1, 2, 4), _CLUSTERS) if suits(*option)]
    splits = _SPLITS if may_split else (1,)
    return np.array([(*tile, k_blocks, *cluster, split) for tile, k_blocks, cluster in kernels for split in splits])


def options_for(shape: GemmShape) -> Option:
    """All of them, as arrays."""
    few_tiles = shape.may_split and shape.m * shape.n <= shape.multiprocessors * 128 * 128
    return Option(*_table(shape.products, shape.promote, shape.transposed, few_tiles, shape.input_axes).T)
