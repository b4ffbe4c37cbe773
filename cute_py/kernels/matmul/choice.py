"""Chooses a GEMM's kernel and its split of K from the shape alone. Nothing is tuned at run time."""

from __future__ import annotations

from dataclasses import replace

import ctm_py as ctm
from cute_py import ceil_div, default_tile, host

from .config import Choice, GemmConfig, GemmShape
from .hopper_choice import choose_wgmma

_MOST_SPLITS, _FEWEST_SPLIT_K_TILES = 16, 32
_MMA_SYNC_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (32, 64))


def _splits(shape: GemmShape, tiles: int, depth: int) -> int:
    if not shape.may_split or shape.batches * shape.products > 1:
        return 1
    return max(min(shape.multiprocessors // tiles, shape.k // (_FEWEST_SPLIT_K_TILES * depth), _MOST_SPLITS), 1)


def _choose_tcgen05(target: ctm.Target, shape: GemmShape) -> Choice:
    """The widest tile that leaves no SM idle. No card has been measured, so there is no model of time."""
    cluster = (2 if shape.m > 128 else 1, 1)
    rows = ceil_div(shape.m, 128) * shape.batches
    widths = [n for n in (256, 128) if n * shape.products <= 256 and n < 2 * shape.n]
    width = next((n for n in widths if rows * ceil_div(shape.n, n) >= shape.multiprocessors), 64)
    depth = default_tile(target, shape.bits)[2]
    splits = _splits(shape, rows * ceil_div(shape.n, width), depth)
    return Choice(GemmConfig((128, width, depth), cluster, split_k=splits > 1), splits)


def _choose_mma_sync(target: ctm.Target, shape: GemmShape) -> Choice:
    """The largest tile that leaves no SM idle, or else a split of K. There is no model of time."""

    def count(tile: tuple[int, int]) -> int:
        return int(ceil_div(shape.m, tile[0]) * ceil_div(shape.n, tile[1]) * shape.batches)

    promote = shape.promote and (shape.bits == 32 or not target.supports("mma.sync.full_fp8_accumulation"))
    depth = default_tile(target, shape.bits)[2]
    tiles = [(rows, columns // shape.products) for rows, columns in _MMA_SYNC_TILES[promote:]]
    snug = [tile for tile in tiles if tile[0] < 2 * shape.m and tile[1] < 2 * shape.n] or tiles[-1:]
    tile = next((tile for tile in snug if count(tile) >= shape.multiprocessors), snug[-1])
    splits = _splits(shape, count(tile), depth)
    return Choice(GemmConfig((*tile, depth), (1, 1), split_k=splits > 1, promote=promote), splits)


@host.cached
def choose_gemm(target: ctm.Target, shape: GemmShape) -> Choice:
    if target.supports("wgmma"):
        return choose_wgmma(shape)
    if not target.supports("tcgen05"):
        return _choose_mma_sync(target, shape)
    if shape.bits == 32 and shape.promote:  # an accumulator in tensor memory is never promoted, so its errors add up
        config, splits, *_ = _choose_mma_sync(target, shape)
        return Choice(replace(config, mma_sync=True), splits)
    return _choose_tcgen05(target, shape)
