"""Which kernel a shape gets, and how its K is split."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import ctm_py as ctm
from cute_py import StreamK, host

ROW_STEP = 8  # of an elastic tile's height
_MOST_PARTS = 16  # of one tile, by stream-K
# For estimates, in nanoseconds of one SM. Those of the tensor cores and of splits are from `gemm`'s model of Hopper.
_INTEGER, _FLOAT = 0.017, 0.026  # to unpack a weight
_FEW_WARPS = 1.2  # a factor on that, with two warps to a scheduler
_PRODUCT, _NARROW = 0.000264, 9  # of a weight and a row; an MMA takes as long as if it had so many more rows
_BYTES = 33  # from memory, in a nanosecond
_STREAM_K, _CLUSTER, _SENT_OUTPUT = 3250, 200, 0.08
_APART = 1.03  # a factor on stream-K, whose CTAs are at different places in K and so share less in L2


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

    def __post_init__(self) -> None:
        if not (isinstance(self.tile, tuple) and isinstance(self.cluster, tuple)):
            raise ctm.LaunchError(f"`tile` and `cluster` are tuples: {self}")
        counts = (*self.tile, *self.cluster, self.ctas_per_sm, self.cluster_k, 1 + (self.workers or 0))
        if (len(self.tile), len(self.cluster)) != (3, 2) or not all(type(n) is int and n > 0 for n in counts):
            raise ctm.LaunchError(f"a tile has three extents and a cluster two, and all counts are positive: {self}")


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
    is_integer: bool = True


class Choice(NamedTuple):
    config: WeightOnlyConfig
    height: int
    split_tiles: int
    workers: int


def _hopper_configs(problem: Problem) -> Iterator[WeightOnlyConfig]:
    """Few rows want four warps to a scheduler, which hide the latency of unpacking, and rows of 128 bytes."""
    products, rows = problem.products, next(rows for rows in (8, 16, 32, 64, 128) if min(problem.m, 128) <= rows)
    if rows <= 16:
        tile = rows, 128, max(1024 // problem.bits // products, 128)
        plain = WeightOnlyConfig(tile, ctas_per_sm=2, stream_weights=True, prefetch=4)
    elif rows <= 64:
        plain = WeightOnlyConfig((rows, 128, 128), stream_weights=True, prefetch=4)
    else:
        plain = WeightOnlyConfig((128, 128, 128 // products), elastic=True)
    yield plain
    if 16 < rows <= 64 and products == 1:
        yield replace(plain, tile=(rows, 256, 512 // problem.bits))
    if problem.m > 128 and products == 1:
        yield WeightOnlyConfig((256, 128, 64), cluster=(1, 2), elastic=True)
    room = (32 if plain.ctas_per_sm > 1 else 96 if rows <= 64 else 64) << 10  # for the other CTAs' accumulators
    for parts in (2, 4, 8) if problem.may_split and problem.m <= 128 else ():
        if (parts - 1) * rows * 128 * products * 4 <= room:
            yield replace(plain, cluster_k=parts)


def configs_for(target: ctm.Target, problem: Problem) -> list[WeightOnlyConfig]:
    if target.supports("wgmma"):
        return [*_hopper_configs(problem)]
    rows = next(rows for rows in (16, 64, 128) if min(problem.m, 128) <= rows)
    if target.supports("tcgen05"):
        return [WeightOnlyConfig((rows, 128, 128), stream_weights=rows < 128)]
    rows = min(rows, 128 // problem.products)
    return [WeightOnlyConfig((rows, 128, 128 if rows == 16 and problem.bits * problem.products <= 8 else 64))]


def _fitted(config: WeightOnlyConfig, problem: Problem, is_elastic: bool) -> Iterator[tuple[float, Choice]]:
    """The ways to launch one kernel, each after an estimate of its nanoseconds."""
    (most, width, depth), (cluster_rows, cluster_columns) = config.tile, config.cluster
    down, k_tiles = _ceil_div(problem.m, most * cluster_rows), _ceil_div(problem.k, depth)
    height = _ceil_div(problem.m, down * cluster_rows * ROW_STEP) * ROW_STEP if is_elastic else most
    tiles = down * _ceil_div(problem.n, width * cluster_columns) * problem.batches
    in_cluster = cluster_rows * cluster_columns * config.cluster_k
    sms = problem.multiprocessors
    sms = sms * 10 // 11 if in_cluster > 2 * config.ctas_per_sm else sms  # large clusters leave some SMs out
    at_once, outputs = max(sms // in_cluster, 1), height * width * problem.products

    def multiplying(clusters: int, k_tiles_each: int) -> float:
        rounds = _ceil_div(clusters, at_once)
        slowing = 1 if min(rounds, config.ctas_per_sm) * width >= 256 else _FEW_WARPS
        each = max(slowing * (_INTEGER if problem.is_integer else _FLOAT), _PRODUCT * (height + _NARROW))
        return rounds * k_tiles_each * depth * width * problem.products * each

    memory = problem.n * problem.k * problem.products * problem.batches * problem.bits / 8 / (_BYTES * sms)
    whole, resident = multiplying(tiles, _ceil_div(k_tiles, config.cluster_k)), at_once * config.ctas_per_sm
    sending = 0.0
    if config.cluster_k > 1:  # its CTAs are not persistent, so it is for one wave
        sending = _CLUSTER + (config.cluster_k - 1) * outputs * _SENT_OUTPUT if tiles <= resident else math.inf
    may_split = problem.may_split and config.cluster_k == 1
    if may_split and config.workers:
        yield 0, Choice(config, height, tiles, config.workers)
        return
    yield max(whole, memory) + sending, Choice(config, height, 0, 0)

    waves, rest = divmod(tiles, resident)
    split_tiles = rest + min(waves, 1) * resident
    if not may_split or not rest or config.workers == 0 or not StreamK.can_split(split_tiles * k_tiles, resident):
        return
    most_workers = min(resident, split_tiles * min(k_tiles, _MOST_PARTS))
    for workers in filter(None, (most_workers // split_tiles * split_tiles, most_workers)):
        shared = (_APART if down > 1 else 1) * multiplying(workers, _ceil_div(split_tiles * k_tiles, workers))
        parts = _ceil_div(workers, split_tiles) + bool(workers % split_tiles) - 1
        time = (
            max(multiplying(tiles - split_tiles, k_tiles) + shared, memory) + _STREAM_K + parts * outputs * _SENT_OUTPUT
        )
        yield time, Choice(config, height, split_tiles, workers)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@host.cached
def choose(target: ctm.Target, problem: Problem, config: WeightOnlyConfig | None = None) -> Choice:
    configs, has_elastic_tiles = [config] if config else configs_for(target, problem), target.supports("wgmma")
    options = (option for own in configs for option in _fitted(own, problem, own.elastic and has_elastic_tiles))
    return min(options, key=lambda option: option[0])[1]
