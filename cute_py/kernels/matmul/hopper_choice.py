"""Which of Hopper's kernels a shape gets, with which tile and split of K.

The model runs once for a range of Ms and Ks. Each call then only shortens the tile that it chose to fit M exactly.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from cute_py import StreamK

from .config import SPAN_STEP, Choice, GemmConfig, GemmShape
from .hopper_kernels import K_BLOCK_BYTES, HopperKernel, Split, kernels_for
from .hopper_model import Costs, Option, nanoseconds, resident_clusters, stream_k_share, work_of

_RANGE_BITS = 4  # 8 ranges of M or K for each doubling
_FEWEST_K_TILES, _MOST_PARTS, _MOST_STREAM_K_PARTS = 3, 32, 4  # of a part of a split
_MOST_CHOICES = 4096
_COSTS = Costs()


def _span(extent: int, tiles: int, step: int) -> int:
    """The shortest with which so many tiles cover the extent."""
    return -(-extent // (tiles * step)) * step


def _spans(extent: int, most: int, in_cluster: int, step: int, others: int, resident: int) -> set[int]:
    """For the fewest tiles along one side, and for as many as fill some waves, beside `others` along the other."""
    fewest = -(-extent // (most * in_cluster))
    waves = -(-fewest * others // resident)
    counts = (fewest, resident // 2 // others, *((waves + more) * resident // others for more in range(3)))
    return {_span(extent, max(count, fewest) * in_cluster, step) for count in (*counts, fewest + (waves == 1))}


def _tile_shapes(shape: GemmShape, kernel: HopperKernel, resident: int) -> Iterator[tuple[int, int]]:
    cluster_rows, cluster_columns = kernel.cluster
    across = -(-shape.n // (kernel.columns * cluster_columns)) * shape.batches
    elastic_height, elastic_width = kernel.elastic
    for height in (
        _spans(shape.m, kernel.rows, cluster_rows, SPAN_STEP, across, resident) if elastic_height else [kernel.rows]
    ):
        down, widths = -(-shape.m // (height * cluster_rows)) * shape.batches, {kernel.columns}
        if elastic_width and (not elastic_height or down * across < resident):  # beside a height, it saves only loads
            widths |= _spans(shape.n, kernel.columns, cluster_columns, shape.column_step, down, resident)
        yield from ((height, width) for width in widths)


def _parts(shape: GemmShape, kernel: HopperKernel, tiles: int, resident: int) -> set[int]:
    if kernel.split is Split.NEVER or not shape.may_split:
        return {1} if kernel.split in (Split.NEVER, Split.STREAM_K) else set()
    if kernel.split is Split.CLUSTER:
        return {1} if tiles <= resident * (2 if kernel.few_stages else 1) else set()
    k_tiles = shape.k * shape.bits // (8 * K_BLOCK_BYTES * kernel.k_blocks)
    if kernel.split is Split.TWO_KERNELS:
        most = min(resident // tiles, k_tiles // _FEWEST_K_TILES, _MOST_PARTS) if shape.batches == 1 else 0
        return {parts for parts in (most, most // 2) if parts > 1}
    if k_tiles < 2 * _FEWEST_K_TILES or not tiles % resident or not StreamK.can_split(4 * resident * k_tiles, resident):
        return {1}
    return {0, 1, min(resident // (tiles % resident), _MOST_STREAM_K_PARTS)}


def options_of(shape: GemmShape, kernels: Sequence[HopperKernel]) -> Iterator[Option]:
    for kernel in kernels:
        resident = resident_clusters(kernel, shape.multiprocessors)
        for height, width in _tile_shapes(shape, kernel, resident) if resident else ():
            tiles = _clusters(shape, kernel, height, width)
            yield from (Option(kernel, height, width, parts) for parts in _parts(shape, kernel, tiles, resident))


def _clusters(shape: GemmShape, kernel: HopperKernel, height: int, width: int) -> int:
    return -(-shape.m // (height * kernel.cluster[0])) * -(-shape.n // (width * kernel.cluster[1])) * shape.batches


@functools.lru_cache(_MOST_CHOICES)
def _config(kernel: HopperKernel, bits: int, promote: bool) -> GemmConfig:
    """One object for each kernel, which a replay compares quickly."""
    return kernel.config(bits, promote)


@functools.lru_cache(_MOST_CHOICES)
def _fastest(shape: GemmShape) -> tuple[Option, int, GemmConfig]:
    """With its number of tiles along M."""
    best = min(options_of(shape, kernels_for(shape)), key=lambda option: nanoseconds(work_of(shape, option), _COSTS))
    in_cluster = best.kernel.cluster[0]
    return best, -(-shape.m // (best.height * in_cluster)) * in_cluster, _config(best.kernel, shape.bits, shape.promote)


def _top_of_range(extent: int) -> int:
    step = max(1 << extent.bit_length() >> _RANGE_BITS, SPAN_STEP)
    return -(-extent // step) * step


def choice_of(shape: GemmShape, option: Option, config: GemmConfig) -> Choice:
    kernel, height, width, parts = option
    spans = height if kernel.elastic[0] else None, width if kernel.elastic[1] else None
    if kernel.split is not Split.STREAM_K:
        return Choice(config, parts, *spans)
    tiles, resident = _clusters(shape, kernel, height, width), resident_clusters(kernel, shape.multiprocessors)
    return Choice(config, 1, *spans, *stream_k_share(tiles, resident, parts))


def choose_wgmma(shape: GemmShape) -> Choice:
    (kernel, height, width, parts), down, config = _fastest(
        GemmShape(_top_of_range(shape.m), _top_of_range(shape.k), *shape[2:])
    )
    height = _span(shape.m, down, SPAN_STEP) if kernel.elastic[0] else height
    return choice_of(shape, Option(kernel, height, width, parts), config)
