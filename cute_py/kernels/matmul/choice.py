"""Chooses a GEMM's tile, cluster and split of K from a model of its time. Nothing is tuned at run time."""

from __future__ import annotations

from typing import NamedTuple

import ctm_py as ctm
from cute_py import ceil_div, default_tile, host

from .config import GemmConfig, GemmShape
from .hopper_model import ranked_on_hopper

_MOST_SPLITS, _FEWEST_SPLIT_K_TILES = 16, 32
_MMA_SYNC_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (32, 64))


class Choice(NamedTuple):
    config: GemmConfig
    splits: int = 1


def _choose_wgmma(shape: GemmShape) -> Choice:
    (best,) = ranked_on_hopper(shape, 1)
    return Choice(best.config(shape), best.splits)


def _choose_tcgen05(target: ctm.Target, shape: GemmShape) -> Choice:
    """The widest tile that leaves no SM idle. No card has been measured, so there is no model of time."""
    cluster = (2 if shape.m > 128 else 1, 1)
    rows = ceil_div(shape.m, 128) * shape.batches
    widths = [n for n in (256, 128) if n * shape.products <= 256 and n < 2 * shape.n]
    width = next((n for n in widths if rows * ceil_div(shape.n, n) >= shape.multiprocessors), 64)
    depth, per_tile = default_tile(target, shape.bits)[2], shape.multiprocessors // (rows * ceil_div(shape.n, width))
    splits = max(min(per_tile, shape.k // (_FEWEST_SPLIT_K_TILES * depth), _MOST_SPLITS), 1) if shape.may_split else 1
    return Choice(GemmConfig((128, width, depth), cluster, split_k=splits > 1), splits)


def _choose_mma_sync(target: ctm.Target, shape: GemmShape) -> Choice:
    """The largest tile that leaves no SM idle, or else a split of K. There is no model of time."""

    def count(tile: tuple[int, int]) -> int:
        return int(ceil_div(shape.m, tile[0]) * ceil_div(shape.n, tile[1]) * shape.batches)

    promote = shape.promote and not target.supports("mma.sync.full_fp8_accumulation")
    depth = default_tile(target, shape.bits)[2]
    tiles = [(rows, columns // shape.products) for rows, columns in _MMA_SYNC_TILES[promote:]]
    snug = [tile for tile in tiles if tile[0] < 2 * shape.m and tile[1] < 2 * shape.n] or tiles[-1:]
    tile = next((tile for tile in snug if count(tile) >= shape.multiprocessors), snug[-1])
    wanted = min(shape.multiprocessors // count(tile), shape.k // (_FEWEST_SPLIT_K_TILES * depth), _MOST_SPLITS)
    splits = max(wanted, 1) if shape.may_split else 1
    return Choice(GemmConfig((*tile, depth), (1, 1), split_k=splits > 1, promote=promote), splits)


@host.cached
def choose_gemm(target: ctm.Target, shape: GemmShape) -> Choice:
    if target.supports("wgmma"):
        return _choose_wgmma(shape)
    return _choose_tcgen05(target, shape) if target.supports("tcgen05") else _choose_mma_sync(target, shape)
