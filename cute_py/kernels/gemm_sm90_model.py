"""A model of the Hopper GEMM's time, in cycles, which it evaluates for every configuration at once.

Each step of K, which is `STEP_BYTES` of each row of both operands, takes as long as the slowest of the units that it
passes through. `python -m benchmarks.gemm_model` measures configurations and fits the costs to them.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from .gemm_epilogue import piece_rows
from .gemm_problem import STEP_BYTES, WGMMA_ROWS, GemmConfig, GemmShape


class Costs(NamedTuple):
    shared_row: float = 0.585  # written to shared memory or read from it
    requested_row: float = 1.57  # by TMA
    absent_row: float = 2.71  # TMA is slower to fill a row beyond the edge with zeros than to load one
    absent_tile: float = 0.767  # a factor on that, if the whole tile is beyond it
    l2_row: float = 1.65
    distinct_row: float = 0.363  # a factor on that, as L2 merges the requests of several blocks for one row
    multicast: float = 1.61  # a factor on a row that is multicast, which L2 does not merge
    multicast_reader: float = 5.01  # for each cluster that multicasts the same tile
    straddling: float = 1.53  # a factor on a row that straddles two cache lines
    traffic_row: float = 0.00642  # what loads take from the other units, through power and contention
    crowding: float = 4.63  # how steeply the costs of L2 grow with the share of multiprocessors at work
    stage: float = 91.9  # its barriers and its instructions
    cluster_stage: float = 123
    latency: float = 1570  # of a load, which the stages in flight share
    output: float = 0.0688
    piece: float = 24.5
    start: float = 2680
    start_row: float = 1.14
    cluster_start: float = 12.2  # for each further block
    split: float = 2290
    split_output: float = 0.00546
    memory_bytes: float = 2200  # in a cycle
    cache_bytes: float = 37.6e6
    second_copy: float = 0.841  # each half of L2 keeps its own copy of what its multiprocessors read
    second_read: float = 0.265
    idle_memory: float = 0.464  # memory needs all the multiprocessors to keep it busy
    step_corner: float = 4.28  # the powers of two soft maxima, since limits that are close overlap imperfectly
    memory_corner: float = 4.31


class Option(NamedTuple):
    """A stage holds `steps` steps. For the model, each field is an array over many options."""

    rows: Any
    columns: Any
    steps: Any
    cluster_rows: Any
    cluster_columns: Any
    splits: Any

    def config(self, shape: GemmShape) -> GemmConfig:
        tile = (self.rows, self.columns, self.steps * STEP_BYTES * 8 // shape.bits)
        cluster, band = (self.cluster_rows, self.cluster_columns), _BAND_ROWS // self.rows
        return GemmConfig(tile, cluster, band=band, split_k=self.splits > 1, promote=shape.promote)


_OUTPUTS_PER_CYCLE = 32  # of one step, by the tensor cores
_STAGE_ROWS, _MOST_STAGES = 1600, 12  # what shared memory holds
_CACHE_EDGE = 12  # how sharply operands stop fitting L2
_BAND_ROWS = 2048
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4))
_MOST_SUMS = {64: 256, 128: 256, 192: 192, 256: 128}  # the widest wgmma whose sums fit the registers, by its rows
_MOST_PROMOTED_SUMS = {64: 192, 128: 192}
_WIDTHS = (256, 224, 192, 160, 128, 96, 64, 48, 32, 16)
_SWAPPED_HEIGHTS = (8, 16, 24, 32, 40, 48, 56, 72, 80, 96, 112, 144, 160, 176, 208, 224)
_MOST_ROWS_OF_STAGE = 384  # where it holds several steps
_PIECE_SIDE = np.array([piece_rows(side, WGMMA_ROWS) if side else 0 for side in range(0, 257, 8)])


def _ceil_div(count: Any, part: Any) -> Any:
    return -(-count // part)


def _slowest(corner: float, *times: Any) -> Any:
    return sum(time**corner for time in times) ** (1 / corner)


class _Operand:
    """How the blocks load one operand: tiles of `rows` rows, each wanted by `readers` blocks, `sharers` at a time."""

    def __init__(self, cost: Costs, extent: Any, rows: Any, tiles: Any, readers: Any, sharers: Any, waves: Any) -> None:
        share = np.where(sharers > 1, cost.multicast / sharers, 1)
        present, gap = extent / tiles, tiles * rows - extent
        # In a single wave the block at the edge holds all up. In many, each has its turn there.
        absent = gap / tiles + (np.minimum(gap, rows) - gap / tiles) / np.sqrt(waves)
        self.absent = absent / sharers * np.where(gap >= rows, cost.absent_tile, 1)
        self.requested, self.loaded = rows * share, present / sharers
        self.from_l2 = present * (share + cost.distinct_row * (1 + (readers > sharers)) / readers)
        self.multicast_readers = (sharers > 1) * readers / sharers


def cycles(shape: GemmShape, option: Option, cost: Costs) -> Any:
    rows, columns, steps, cluster_rows, cluster_columns, splits = option
    swapped, products, blocks = rows % WGMMA_ROWS != 0, shape.products, cluster_rows * cluster_columns
    mma_rows, mma_columns = np.where(swapped, columns, rows), np.where(swapped, rows, columns)
    stage_rows, outputs = rows + columns * products, rows * columns * products

    down = _ceil_div(shape.m, rows * cluster_rows) * cluster_rows
    across = _ceil_div(shape.n, columns * cluster_columns) * cluster_columns
    tiles = down * across * shape.batches * splits
    usable = shape.multiprocessors - shape.multiprocessors // 11 * (blocks > 2)  # clusters cannot span GPCs
    waves = _ceil_div(tiles, np.maximum(usable // blocks, 1) * blocks)
    busy, together = tiles / waves / shape.multiprocessors, np.maximum(tiles / waves / splits, 1)
    band = np.minimum(np.minimum(down, _BAND_ROWS // rows), together)
    a = _Operand(cost, shape.m, rows, down, np.clip(together / band, 1, across), cluster_columns, waves)
    b = _Operand(cost, shape.n * products, columns * products, across, band, cluster_rows, waves)

    straddling = np.where(shape.whole_lines, 1, cost.straddling)
    step = _slowest(
        cost.step_corner,
        outputs / _OUTPUTS_PER_CYCLE,
        (stage_rows + products * mma_rows * (1 + mma_columns / WGMMA_ROWS)) * cost.shared_row,
        (a.requested + b.requested) * cost.requested_row * straddling
        + (a.absent + b.absent) * cost.absent_row * busy**2,
        (a.from_l2 + b.from_l2) * cost.l2_row * busy**cost.crowding,
        np.maximum(a.multicast_readers, b.multicast_readers) * cost.multicast_reader,
        (cost.stage + (blocks > 1) * cost.cluster_stage) / steps,
        cost.latency / (np.minimum(_STAGE_ROWS // (stage_rows * steps), _MOST_STAGES) - 1) / steps,
    )
    step += (a.loaded + b.loaded) * cost.traffic_row * busy**2
    depth_bytes = shape.k * shape.bits // 8
    pieces = mma_columns / np.where(swapped, _PIECE_SIDE[rows // 8], np.gcd(columns, 64)) * (1 + (mma_rows == 256))
    tile = (
        _ceil_div(depth_bytes, STEP_BYTES * steps * splits) * steps * step + outputs * cost.output + pieces * cost.piece
    )

    a_bytes, b_bytes = (depth_bytes * extent * shape.batches * 1.0 for extent in (shape.m, shape.n * products))
    # The likelihood that an operand's readers are in both halves of L2.
    shared_bytes = a_bytes * (1 - 2 ** (1 - across / cluster_columns)) + b_bytes * (1 - 2 ** (1 - down / cluster_rows))
    missed = 1 / (1 + (cost.cache_bytes / (a_bytes + b_bytes + shared_bytes * cost.second_copy)) ** _CACHE_EDGE)
    memory = (a_bytes + b_bytes + shared_bytes * cost.second_read) * missed / cost.memory_bytes
    return (
        _slowest(cost.memory_corner, waves * tile, memory * (1 + cost.idle_memory * (1 - busy) ** 2))
        + (cost.start + stage_rows * steps * cost.start_row + (blocks - 1) * cost.cluster_start)
        + (splits > 1) * (cost.split + splits * shape.m * shape.n * cost.split_output)
    )


@functools.cache
def _options(products: int, promote: bool, transposed: tuple[bool, bool], may_split: bool) -> Any:
    widest = _MOST_PROMOTED_SUMS if promote else _MOST_SUMS
    tiles = [(rows, n) for rows, most in widest.items() for n in _WIDTHS if n * products <= most]
    tiles += [(m, columns) for columns, most in widest.items() for m in _SWAPPED_HEIGHTS if m * products <= most]

    def suits(tile: tuple[int, int], steps: int, cluster: tuple[int, int]) -> bool:
        deep_enough = steps == 1 or (not promote and (tile[0] + tile[1] * products) * steps <= _MOST_ROWS_OF_STAGE)
        small_enough = cluster[0] * cluster[1] <= 2 or tile[0] * tile[1] * products <= 128 * 128
        # A block's share of a multicast is whole groups of 8 rows. A transposed operand's rows fill the swizzle.
        sides = zip(tile, cluster[::-1], transposed, strict=True)
        whole = all(side % 64 == 0 if turned else side // 8 * steps % shares == 0 for side, shares, turned in sides)
        return deep_enough and small_enough and whole

    kernels = [option for option in itertools.product(tiles, (1, 2, 4), _CLUSTERS) if suits(*option)]
    splits = _SPLITS if may_split else (1,)
    return np.array([(*tile, steps, *cluster, split) for tile, steps, cluster in kernels for split in splits])


def ranked_on_hopper(shape: GemmShape, count: int) -> list[Option]:
    """The options that the model expects to be fastest, best first."""
    few_tiles = shape.may_split and shape.m * shape.n <= shape.multiprocessors * 128 * 128
    options = _options(shape.products, shape.promote, shape.transposed, few_tiles)
    best = np.argsort(cycles(shape, Option(*options.T), Costs()), kind="stable")[:count]
    return [Option(*fields) for fields in options[best].tolist()]
