"""A model of the Hopper GEMM's time, in cycles. Its constants were fitted to a sweep of configurations on an H100."""

from __future__ import annotations

import heapq
import itertools
import math

from cute_py import ceil_div

from .gemm_problem import STEP_BYTES, GemmConfig, GemmShape

# One step of K is limited by the slowest of these, in cycles per output, or per row of `STEP_BYTES`.
_MMA, _SHARED_READ, _L2_READ = 1 / 32, 0.8, 1.85
_SHORTEST_STEP = 300
_STRADDLING_ROWS = 2.5  # a row that straddles two cache lines costs L2 this much more
_LARGE_MULTICAST = 1.25  # small tiles wait longer when it is their larger operand that is shared
_CLOCK_SAG, _TRAFFIC_SAG = 0.15, 0.4  # power, with every multiprocessor busy: as a share, and in cycles per row loaded
_UNEVEN_TILE = 1.02  # three consumers, or a width that is no multiple of 64
_OUTPUT, _PIECE = 0.04, 30
_CLUSTER = 200
_SPLIT, _SPLIT_OUTPUT = 6000, 0.004
_MEMORY_BYTES_PER_CYCLE, _CACHE_BYTES = 1500, 40_000_000
_STREAMED_ONCE = 0.96  # memory serves an operand faster when one request brings it to two blocks

_MOST_SPLITS = 16
_BAND_ROWS = 2048
_MOST_SUMS = {64: 256, 128: 256, 192: 192, 256: 128}  # the widest tile whose sums fit the registers, by its rows
_MOST_PROMOTED_SUMS = {64: 192, 128: 192}
_WIDTHS = (256, 224, 192, 160, 128, 96, 64, 32)


def _slowest(*times: float) -> float:
    """A maximum with a soft corner, since limits that are close do not overlap perfectly."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def _cycles(shape: GemmShape, tile: tuple[int, int], cluster: tuple[int, int], splits: int) -> float:
    rows, columns = tile[0], tile[1] * shape.products
    blocks = cluster[0] * cluster[1]
    usable = shape.multiprocessors - shape.multiprocessors // 11 * (blocks > 2)  # clusters cannot span GPCs
    clusters = (
        ceil_div(shape.m, tile[0] * cluster[0]) * ceil_div(shape.n, tile[1] * cluster[1]) * shape.batches * splits
    )
    waves = ceil_div(clusters, max(usable // blocks, 1))
    busy = clusters * blocks / waves / shape.multiprocessors
    step = _slowest(
        rows * columns * _MMA * (1 + _CLOCK_SAG * busy),
        (rows * (1 + shape.products) + columns + columns * rows / 64) * _SHARED_READ,
        (rows / cluster[1] + columns / cluster[0]) * _L2_READ * (1 if shape.whole_lines else _STRADDLING_ROWS),
        _SHORTEST_STEP,
    )
    if rows * columns <= 128 * 64 and (rows * (cluster[1] > 1) > columns or columns * (cluster[0] > 1) > rows):
        step *= _LARGE_MULTICAST
    step += (rows + columns) * _TRAFFIC_SAG * busy
    if rows == 192 or tile[1] % 64:
        step *= _UNEVEN_TILE
    depth_bytes = shape.k * shape.bits // 8
    epilogue = rows * columns * _OUTPUT + _PIECE * tile[1] / math.gcd(tile[1], 64)
    cycles = waves * (ceil_div(ceil_div(depth_bytes, STEP_BYTES), splits) * step + epilogue)
    operand_bytes = depth_bytes * (shape.m + shape.n * shape.products) * shape.batches
    if operand_bytes > _CACHE_BYTES:
        shares_larger = cluster[shape.m > shape.n] > 1 and min(shape.m, shape.n) > tile[shape.m > shape.n]
        cycles = _slowest(cycles, operand_bytes / _MEMORY_BYTES_PER_CYCLE * (_STREAMED_ONCE if shares_larger else 1))
    return float(
        cycles + _CLUSTER * (blocks > 1) + (splits > 1) * (_SPLIT + splits * shape.m * shape.n * _SPLIT_OUTPUT)
    )


def ranked_on_hopper(shape: GemmShape, count: int) -> list[tuple[GemmConfig, int]]:
    """The configurations and splits of K that the model expects to be fastest, best first."""
    widest = _MOST_PROMOTED_SUMS if shape.promote else _MOST_SUMS
    tiles = [(rows, n) for rows, most in widest.items() for n in _WIDTHS if n * shape.products <= most]
    few_tiles = shape.may_split and shape.m * shape.n <= shape.multiprocessors * 128 * 128
    splits = range(1, _MOST_SPLITS + 1) if few_tiles else (1,)
    options = itertools.product(tiles, ((1, 1), (2, 1), (1, 2), (2, 2)), splits)
    depth = STEP_BYTES * 8 // shape.bits
    return [
        (
            GemmConfig((*tile, depth), cluster, band=_BAND_ROWS // tile[0], split_k=split > 1, promote=shape.promote),
            split,
        )
        for tile, cluster, split in heapq.nsmallest(count, options, key=lambda option: _cycles(shape, *option))
    ]


def fastest_on_hopper(shape: GemmShape) -> tuple[GemmConfig, int]:
    return ranked_on_hopper(shape, 1)[0]
