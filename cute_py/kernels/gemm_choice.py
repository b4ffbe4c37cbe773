"""Chooses a GEMM's kernel, tile, cluster and split of K from a model of its time. Nothing is tuned at run time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import ctm_py as ctm
from cute_py import ceil_div

from . import gemm_sm100
from .gemm_mma_sync import mma_sync_gemm
from .gemm_problem import STEP_BYTES, GemmConfig, GemmShape
from .gemm_sm90 import hopper_gemm
from .gemm_sm90_model import ranked_on_hopper

__all__ = ["Choice", "GemmShape", "choose_gemm", "kernel_for"]

_MOST_SPLITS, _FEWEST_SPLIT_STEPS = 16, 32
_MMA_SYNC_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (32, 64))


class Choice(NamedTuple):
    kernel: ctm.Kernel
    config: GemmConfig
    splits: int = 1


def _choose_hopper(shape: GemmShape) -> Choice:
    (best,) = ranked_on_hopper(shape, 1)
    return Choice(hopper_gemm, best.config(shape), best.splits)


def _choose_sm100(shape: GemmShape) -> Choice:
    """The widest tile that leaves no multiprocessor idle. No card has been measured, so there is no model of time."""
    cluster = (2 if shape.m > 128 else 1, 1)
    rows = ceil_div(shape.m, 128) * shape.batches
    widths = [n for n in (256, 128) if n * shape.products <= 256 and n < 2 * shape.n]
    width = next((n for n in widths if rows * ceil_div(shape.n, n) >= shape.multiprocessors), 64)
    depth, per_tile = STEP_BYTES * 8 // shape.bits, shape.multiprocessors // (rows * ceil_div(shape.n, width))
    splits = max(min(per_tile, shape.k // (_FEWEST_SPLIT_STEPS * depth), _MOST_SPLITS), 1) if shape.may_split else 1
    return Choice(gemm_sm100.blackwell_gemm, GemmConfig((128, width, depth), cluster, split_k=splits > 1), splits)


def _choose_mma_sync(target: ctm.Target, shape: GemmShape) -> Choice:
    """The largest tile that leaves no multiprocessor idle, or else a split of K. There is no model of time."""

    def count(tile: tuple[int, int]) -> int:
        return int(ceil_div(shape.m, tile[0]) * ceil_div(shape.n, tile[1]) * shape.batches)

    promote = shape.promote and target.number == 89  # elsewhere, mma.sync sums fp8 as it does f16
    step_bytes = STEP_BYTES if target.max_shared_bytes > 128 * 1024 else STEP_BYTES // 2  # for four stages or more
    depth = step_bytes * 8 // shape.bits
    tiles = [(rows, columns // shape.products) for rows, columns in _MMA_SYNC_TILES[promote:]]
    snug = [tile for tile in tiles if tile[0] < 2 * shape.m and tile[1] < 2 * shape.n] or tiles[-1:]
    tile = next((tile for tile in snug if count(tile) >= shape.multiprocessors), snug[-1])
    wanted = min(shape.multiprocessors // count(tile), shape.k // (_FEWEST_SPLIT_STEPS * depth), _MOST_SPLITS)
    splits = max(wanted, 1) if shape.may_split else 1
    return Choice(mma_sync_gemm, GemmConfig((*tile, depth), (1, 1), split_k=splits > 1, promote=promote), splits)


_CHOOSERS: dict[str, Callable[[GemmShape], Choice]] = {
    "sm_90a": _choose_hopper,
    **dict.fromkeys(gemm_sm100.TARGETS, _choose_sm100),
}


@functools.lru_cache(maxsize=4096)
def choose_gemm(target: ctm.Target, shape: GemmShape) -> Choice:
    if target.number < 80:
        raise ctm.KernelError(f"there is no gemm for {target}", remedy="Build it for sm_80 or newer.")
    return _CHOOSERS.get(target.name, functools.partial(_choose_mma_sync, target))(shape)


def kernel_for(config: GemmConfig, usual: ctm.Kernel) -> ctm.Kernel:
    return mma_sync_gemm if config.mma_sync or config.cp_async else usual
