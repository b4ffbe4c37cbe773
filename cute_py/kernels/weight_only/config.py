"""Which kernel a shape gets, and how its K is split."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import ctm_py as ctm
from cute_py import StreamK, ceil_div, host

ROW_STEP = 8  # of an elastic tile's height
_LEAST_PART = 512  # of K, in one worker's share
_MOST_PARTS = 16
_PART_COST = 2  # a part's way through the workspace takes as long as so much of K, for each row of its tile
_SPLIT_COST = 256


@dataclass(frozen=True)
class WeightOnlyConfig:
    """`tile` is rows of activations, rows of weights, and values along K. `stages` defaults to as many as fit."""

    tile: tuple[int, int, int] = (256, 128, 64)
    cluster: tuple[int, int] = (1, 1)
    stages: int | None = None
    ctas_per_sm: int = 1
    elastic: bool = False  # with wgmma, each launch shortens the tile to the rows that it needs
    cluster_k: int = 1  # a cluster of so many CTAs splits each tile's K, in place of stream-K
    workers: int | None = None  # how many clusters share all k-tiles by stream-K, if not as the shape suggests
    stream_weights: bool = False  # they are read once, and so are the first to leave L2
    prefetch: int = 0  # so many k-tiles of weights go to L2 while the previous kernel still runs


class Problem(NamedTuple):
    """What the choice depends on. `products` is 2 with a gate."""

    m: int
    n: int
    k: int
    batches: int
    products: int
    bits: int
    multiprocessors: int
    may_split: bool = True


class Choice(NamedTuple):
    config: WeightOnlyConfig
    height: int
    split_tiles: int
    workers: int


def _hopper_config(problem: Problem) -> WeightOnlyConfig:
    """Few rows need four warps to a scheduler, to hide the latency of unpacking, and rows of 128 bytes from memory."""
    m, line = problem.m, 1024 // problem.bits
    if m <= 64:
        rows = next(rows for rows in (8, 16, 32, 64) if m <= rows)
        depth = line if rows <= 16 and problem.products == 1 else 128 if problem.bits == 4 or rows <= 16 else 64
        # A wide tile reads the activations from L2 half as often.
        is_wide = problem.products == 1 and rows > 8
        ctas = 1 if is_wide or rows > 16 else 2
        tile = rows, 256 if is_wide else 128, depth
        return WeightOnlyConfig(tile, ctas_per_sm=ctas, stream_weights=True, prefetch=4)
    tall_tiles = ceil_div(m, 256) * ceil_div(problem.n, 128) * problem.batches
    if m <= 128 or problem.products > 1 or 2 * tall_tiles <= problem.multiprocessors:
        return WeightOnlyConfig((128, 128, 128 // problem.products), elastic=True)
    return WeightOnlyConfig((256, 128, 64), cluster=(1, 2), elastic=True)


def choose_config(target: ctm.Target, problem: Problem) -> WeightOnlyConfig:
    if target.supports("wgmma"):
        return _hopper_config(problem)
    rows = next(rows for rows in (16, 64, 128) if min(problem.m, 128) <= rows)
    if target.supports("tcgen05"):
        return WeightOnlyConfig((rows, 128, 128), stream_weights=rows < 128)
    rows = min(rows, 128 // problem.products)
    return WeightOnlyConfig((rows, 128, 128 if rows == 16 and problem.bits * problem.products <= 8 else 64))


def _split(config: WeightOnlyConfig, problem: Problem, tiles: int, height: int) -> tuple[int, int]:
    """How many tiles stream-K splits, and among how many workers."""
    resident = max(problem.multiprocessors * config.ctas_per_sm // (config.cluster[0] * config.cluster[1]), 1)
    k_tiles, (waves, rest) = int(ceil_div(problem.k, config.tile[2])), divmod(tiles, resident)
    if config.workers is not None:
        return (tiles, config.workers) if config.workers else (0, 0)
    if not rest:
        return 0, 0
    split_tiles = rest + min(waves, 1) * resident

    def cost(workers: int) -> int:
        """As a length of K."""
        parts = int(ceil_div(workers, split_tiles)) + bool(workers % split_tiles)
        return (
            int(ceil_div(split_tiles * k_tiles, workers)) * config.tile[2] + _SPLIT_COST + _PART_COST * height * parts
        )

    most = min(resident, split_tiles * min(problem.k // _LEAST_PART, _MOST_PARTS))
    workers = min(filter(None, (most // split_tiles * split_tiles, most)), key=cost, default=0)
    pays = workers > 1 and cost(workers) < ceil_div(split_tiles, resident) * k_tiles * config.tile[2]
    return (split_tiles, workers) if pays and StreamK.can_split(split_tiles * k_tiles, workers) else (0, 0)


@host.cached
def choose(target: ctm.Target, problem: Problem, config: WeightOnlyConfig | None = None) -> Choice:
    config = config or choose_config(target, problem)
    (most, width, _), (cluster_rows, cluster_columns) = config.tile, config.cluster
    down = int(ceil_div(problem.m, most * cluster_rows))
    is_elastic = config.elastic and target.supports("wgmma")
    height = int(ceil_div(problem.m, down * cluster_rows * ROW_STEP)) * ROW_STEP if is_elastic else most
    tiles = down * int(ceil_div(problem.n, width * cluster_columns)) * problem.batches
    may_split = problem.may_split and config.cluster_k == 1
    return Choice(config, height, *(_split(config, problem, tiles, height) if may_split else (0, 0)))
