"""A model of the Hopper GEMM's time, in cycles, which it evaluates for every configuration at once.

Each k-block, which is `K_BLOCK_BYTES` of each row of both operands, takes as long as the slowest of the units that it
passes through. `python -m benchmarks.gemm_model` measures configurations and fits the costs to them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .config import GemmShape
from .hopper_options import GROUP_ROWS, K_BLOCK_BYTES, WGMMA_ROWS, Option, PerOption, options_for


class Costs(NamedTuple):
    """In cycles, unless a factor or a size. They are fitted together, so none is a measurement of its own."""

    shared_row: float = 0.389  # written to shared memory or read from it
    requested_row: float = 0.751  # by TMA
    absent_row: float = 4.3  # TMA is slower to fill a row beyond the edge with zeros than to load one
    strip: float = 3.85  # as so many requested rows
    l2_row: float = 1.02
    distinct_row: float = 2.4  # L2 merges requests for one row, but each of its halves serves the row once
    multicast: float = 1.14  # a factor on a row that is multicast, which L2 does not merge
    multicast_reader: float = 3.77  # for each cluster that multicasts the same tile
    straddling: float = 3.63  # a factor on a row that straddles two cache lines
    crowding: float = 6.53  # how steeply the costs of L2 grow with the share of SMs at work
    stage: float = 114  # its barriers and its instructions
    cluster_stage: float = 93.8
    latency: float = 738  # of a load, which the stages in flight share
    output: float = 0.0371
    subtile: float = 72.6
    start: float = 2650
    start_row: float = 2.37
    split: float = 2130
    split_output: float = 0.00335
    memory_bytes: float = 2280  # in a cycle
    cache_bytes: float = 46.3e6
    second_copy: float = 1.46  # each half of L2 keeps its own copy of what its SMs read
    second_read: float = 0.158
    idle_memory: float = 0.511  # memory needs all the SMs to keep it busy
    k_block_corner: float = 2.29  # the powers of two soft maxima, since limits that are close overlap imperfectly
    memory_corner: float = 3.8


_OUTPUTS_PER_CYCLE = 32  # of one k-block, by the tensor cores
_STAGE_ROWS, _MOST_STAGES = 1600, 12  # what shared memory holds
_CACHE_EDGE = 12  # how sharply operands stop fitting L2
_UNUSUAL_TILE, _OUTSIZE_TILE = 1.025, 1.02
_SUBTILE_SIDE = np.array([8 * max(n for n in range(1, 9) if eights % n == 0) for eights in range(33)])


def _ceil_div(count: PerOption, part: PerOption) -> PerOption:
    return -(-count // part)


def _slowest(corner: float, *times: PerOption) -> PerOption:
    return sum(time**corner for time in times) ** (1 / corner)


class _Operand:
    """How the CTAs load one operand: tiles of `rows` rows, each wanted by `readers` CTAs, `sharers` at a time."""

    def __init__(
        self,
        cost: Costs,
        extent: PerOption,
        rows: PerOption,
        tiles: PerOption,
        strips: PerOption,
        readers: PerOption,
        sharers: PerOption,
        waves: PerOption,
    ) -> None:
        share = np.where(sharers > 1, cost.multicast / sharers, 1)
        gap = np.where(strips > 1, -extent % (rows // strips), tiles * rows - extent)
        present = rows - gap / tiles
        # In a single wave the CTA at the edge holds all up. In many, each is there in one of them.
        absent = gap / tiles + (np.minimum(gap, rows) - gap / tiles) / np.sqrt(waves)
        self.absent = absent / sharers
        self.requested = rows * share + (strips - 1) * cost.strip
        self.from_l2, self.distinct = present * share, present * (1 + (readers > sharers)) / readers
        self.multicast_readers = (sharers > 1) * readers / sharers


def cycles(shape: GemmShape, option: Option, cost: Costs) -> PerOption:
    rows, columns, k_blocks, cluster_rows, cluster_columns, splits = option
    swapped, products, ctas = rows % WGMMA_ROWS != 0, shape.products, cluster_rows * cluster_columns
    mma_rows: PerOption = np.where(swapped, columns, rows)
    mma_columns: PerOption = np.where(swapped, rows, columns)
    stage_rows, outputs = rows + columns * products, rows * columns * products

    down = _ceil_div(shape.m, rows * cluster_rows) * cluster_rows
    across = _ceil_div(shape.n, columns * cluster_columns) * cluster_columns
    tiles = down * across * shape.batches * splits
    usable = shape.multiprocessors - shape.multiprocessors // 11 * (ctas > 2)  # clusters cannot span GPCs
    waves = _ceil_div(tiles, np.maximum(usable // ctas, 1) * ctas)
    busy, together = tiles / waves / shape.multiprocessors, np.maximum(tiles / waves / splits, 1)
    group = np.minimum(np.minimum(down, GROUP_ROWS // rows), together)
    a_strips, b_strips = option.strips(shape)
    a = _Operand(cost, shape.m, rows, down, a_strips, np.clip(together / group, 1, across), cluster_columns, waves)
    b = _Operand(cost, shape.n * products, columns * products, across, b_strips, group, cluster_rows, waves)

    straddling = np.where(shape.whole_lines, 1, cost.straddling)
    k_block = _slowest(
        cost.k_block_corner,
        outputs / _OUTPUTS_PER_CYCLE,
        (stage_rows + products * mma_rows * (1 + mma_columns / WGMMA_ROWS)) * cost.shared_row,
        (a.requested + b.requested) * cost.requested_row * straddling
        + (a.absent + b.absent) * cost.absent_row * busy**2,
        (a.from_l2 + b.from_l2) * cost.l2_row * busy**cost.crowding,
        (a.distinct + b.distinct) * cost.distinct_row * busy,
        np.maximum(a.multicast_readers, b.multicast_readers) * cost.multicast_reader,
        (cost.stage + (ctas > 1) * cost.cluster_stage) / k_blocks,
        cost.latency / (np.minimum(_STAGE_ROWS // (stage_rows * k_blocks), _MOST_STAGES) - 1) / k_blocks,
    )
    depth_bytes = shape.k * shape.bits // 8
    subtiles = mma_columns / np.where(swapped, _SUBTILE_SIDE[rows // 8], np.gcd(columns, 64)) * (1 + (mma_rows == 256))
    stages = _ceil_div(depth_bytes, K_BLOCK_BYTES * k_blocks * splits)
    tile = stages * k_blocks * k_block + outputs * cost.output + subtiles * cost.subtile

    a_bytes, b_bytes = (depth_bytes * extent * shape.batches * 1.0 for extent in (shape.m, shape.n * products))
    # The likelihood that an operand's readers are in both halves of L2.
    shared_bytes = a_bytes * (1 - 2 ** (1 - across / cluster_columns)) + b_bytes * (1 - 2 ** (1 - down / cluster_rows))
    missed = 1 / (1 + (cost.cache_bytes / (a_bytes + b_bytes + shared_bytes * cost.second_copy)) ** _CACHE_EDGE)
    memory = (a_bytes + b_bytes + shared_bytes * cost.second_read) * missed / cost.memory_bytes
    return (
        _slowest(cost.memory_corner, waves * tile, memory * (1 + cost.idle_memory * (1 - busy) ** 2))
        + (cost.start + stage_rows * k_blocks * cost.start_row)
        + (splits > 1) * (cost.split + splits * shape.m * shape.n * cost.split_output)
    )


def preference(shape: GemmShape, option: Option, cost: Costs) -> PerOption:
    """The least wins. Each tile is a kernel to build, so an unusual one must be clearly faster."""
    unusual = ((option.rows > 32) & (option.rows % 16 != 0)) | (option.columns % 32 != 0)
    outsize = (np.maximum(option.rows, option.columns) == 256) & (np.minimum(option.rows, option.columns) > 128)
    return cycles(shape, option, cost) * _UNUSUAL_TILE**unusual * _OUTSIZE_TILE**outsize


def ranked_on_hopper(shape: GemmShape, count: int) -> list[Option]:
    """The options that the model expects to be fastest, best first."""
    options = options_for(shape)
    best = np.argsort(preference(shape, options, Costs()), kind="stable")[:count]
    return [Option(*(int(field[index]) for field in options)) for index in best]
