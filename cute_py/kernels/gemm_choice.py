"""Chooses a GEMM's kernel, tile, cluster and split of K from a model of its time. Nothing is tuned at run time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import ctm_py as ctm
from cute_py import ceil_div

from . import gemm_sm100
from .gemm_problem import GemmConfig
from .gemm_sm90 import hopper_gemm


@dataclass(frozen=True)
class GemmShape:
    """What the choice depends on. `products` is 2 for a gated GEMM."""

    batches: int
    m: int
    n: int
    k: int
    bits: int
    multiprocessors: int
    products: int = 1
    promote: bool = False
    may_split: bool = True


class Choice(NamedTuple):
    kernel: ctm.Kernel
    config: GemmConfig
    splits: int = 1


# Cycles of one Hopper multiprocessor.
_MMA_BYTES_PER_CYCLE = 4096  # tile_m × tile_n × bytes along K
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 40
_TILE_CYCLES, _OUTPUTS_PER_CYCLE = 600, 24
_CLUSTER_CYCLES = 600
_SPLIT_CYCLES, _SPLIT_BYTES_PER_CYCLE = 4000, 1500
_STEP_BYTES = 128
_MOST_SPLITS = 16


def _hopper_cycles(shape: GemmShape, tile: tuple[int, int], cluster: tuple[int, int], splits: int) -> float:
    tile_m, width = tile[0], tile[1] * shape.products
    blocks = cluster[0] * cluster[1]
    clusters = (
        ceil_div(shape.m, tile[0] * cluster[0]) * ceil_div(shape.n, tile[1] * cluster[1]) * shape.batches * splits
    )
    waves = ceil_div(clusters, max(shape.multiprocessors // blocks, 1))
    step = _STEP_BYTES * max(
        tile_m * width / _MMA_BYTES_PER_CYCLE,
        (tile_m * shape.products + width * tile_m / 64) / _SHARED_BYTES_PER_CYCLE,
        (tile_m / cluster[1] + width / cluster[0]) / _L2_BYTES_PER_CYCLE,
    )
    steps = ceil_div(ceil_div(shape.k * shape.bits // 8, _STEP_BYTES), splits)
    cycles = waves * (steps * step + _TILE_CYCLES + tile_m * width / _OUTPUTS_PER_CYCLE) + _CLUSTER_CYCLES * (
        blocks > 1
    )
    if splits > 1:
        cycles += _SPLIT_CYCLES + 8 * splits * shape.m * shape.n / _SPLIT_BYTES_PER_CYCLE
    return float(cycles)


def _choose_hopper(shape: GemmShape) -> Choice:
    most_sums = 128 * 256 // shape.products // (1 + shape.promote)
    tiles = [(m, n) for m in (128, 256, 64) for n in (256, 192, 128, 64, 32) if m * n <= most_sums and n * m >= 2048]
    splits = range(1, _MOST_SPLITS + 1) if shape.may_split else (1,)
    options = itertools.product(tiles, ((1, 1), (2, 1), (1, 2)), splits)
    tile, cluster, split = min(options, key=lambda option: _hopper_cycles(shape, *option))
    config = GemmConfig((*tile, _STEP_BYTES * 8 // shape.bits), cluster, split_k=split > 1, promote=shape.promote)
    return Choice(hopper_gemm, config, split)


def _choose_sm100(shape: GemmShape) -> Choice:
    """The widest tile that leaves no multiprocessor idle. No card has been measured, so there is no model of time."""
    cluster = (2 if shape.m > 128 else 1, 1)
    rows = ceil_div(shape.m, 128) * shape.batches
    widths = [n for n in (256, 128) if n * shape.products <= 256 and n < 2 * shape.n]
    width = next((n for n in widths if rows * ceil_div(shape.n, n) >= shape.multiprocessors), 64)
    return Choice(gemm_sm100.blackwell_gemm, GemmConfig((128, width, _STEP_BYTES * 8 // shape.bits), cluster))


_CHOOSERS: dict[str, Callable[[GemmShape], Choice]] = {
    "sm_90a": _choose_hopper,
    **dict.fromkeys(gemm_sm100.TARGETS, _choose_sm100),
}


@functools.lru_cache(maxsize=4096)
def choose_gemm(target: ctm.Target, shape: GemmShape) -> Choice:
    if target.name not in _CHOOSERS:
        raise ctm.KernelError(f"there is no gemm for {target}", remedy=f"Build it for {' or '.join(_CHOOSERS)}.")
    return _CHOOSERS[target.name](shape)
