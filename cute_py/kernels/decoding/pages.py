"""Tiles of a paged cache on their way to shared memory by TMA. Keys beyond a sequence's end arrive as zeros.

A tile spans several pages, so it comes in runs of keys. The run divides both the tile and the page size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import ctm_py as ctm
import cute_py as cute

from .cache import KeyRange

SHORTEST_RUN = 8  # the rows of a swizzle's pattern
_MOST_ROWS = 1 << 30


def tma_run(tile_keys: int, *caches: ctm.ArrayView) -> int | None:
    """The keys of a run, for caches of (pages, page size, ...). None if TMA cannot load them."""
    run = math.gcd(caches[0].shape[1], tile_keys)
    for cache in caches:
        (pages, page_size, *_), (page_stride, slot_stride, *_) = cache.shape, cache.strides
        if run % SHORTEST_RUN or not pages or min(cache.strides) < 0 or not slot_stride or page_stride % slot_stride:
            return None
        if pages * (page_stride // slot_stride) + page_size > _MOST_ROWS:
            return None
    return run


class Run(NamedTuple):
    """The sequence has `length` of its keys."""

    page: ctm.Index
    slot: ctm.Index
    length: ctm.Index


class PageRows:
    """A cache with its pages and slots as one axis of rows, which leaves TMA the axes to clip a run with."""

    def __init__(self, cache: cute.Tensor, run: int) -> None:
        (pages, page_size, *rest), (page_stride, *strides) = cache.shape, cache.stride
        pitch, gap = divmod(page_stride, max(strides[0], 1))
        ctm.require(page_size % run == 0, f"the page size must be a multiple of {run}")
        ctm.require((strides[0] > 0) & (gap == 0), "pages must lie a whole number of slots apart")
        self.pitch, self.last_page, self.page_size = (ctm.on_host(ctm.Int32(n)) for n in (pitch, pages - 1, page_size))
        rows = ctm.on_host(max((pages - 1) * pitch + page_size, 0))
        self.rows, self.run = cute.make_tensor(cache.pointer, cute.Layout((rows, *rest), tuple(strides))), run

    def look_up(self, pages: cute.Tensor, seen: KeyRange, key_tile: ctm.Index, keys: int) -> Run:
        """Lane i gets run i of a tile of so many `keys`, from a sequence's row of the table.

        Call it well before the loads, which then do not wait for the table. A run with no key that is `seen` is empty.
        """
        key = key_tile * keys + ctm.warp.lane() % (keys // self.run) * self.run
        entry, slot = divmod(max(key, 0), self.run)
        if self.page_size != self.run:  # small pages need many loads, and leave no time for a division
            entry, slot = divmod(max(key, 0), max(self.page_size, 1))
        page, length = (
            ctm.Int32(0),
            ctm.where(max(key, seen[0]) < key + self.run, min(max(seen[1] - key, 0), self.run), 0),
        )
        if length > 0:
            page = ctm.Int32(pages[entry])
        return Run(page, slot, length)

    def _first_row(self, run: Run) -> ctm.Index:
        """An entry that is no page gives the nearest one's."""
        row: ctm.Index = min(max(run.page, 0), self.last_page) * self.pitch + run.slot
        return row

    def runs(self, looked_up: Run, keys: int) -> Iterator[tuple[ctm.Index, cute.Tensor]]:
        """For a whole warp: each run's number, and its keys as a whole at whose end tiles clip."""
        own = self._first_row(looked_up), looked_up.length
        for number in ctm.runtime_range(keys // self.run, unroll=1):
            row, length = (ctm.warp.shuffle(value, number) for value in own)
            yield number, self.rows.narrow(0, max(row, 0), max(length, 0))

    def whole_runs(self, looked_up: Run, keys: int) -> list[cute.Tensor]:
        """The same in fewer steps, where no run is short. Tiles of these do not clip."""
        own = self._first_row(looked_up)
        rows = [ctm.warp.shuffle(own, number) for number in ctm.static_range(keys // self.run)]
        return [self.rows.domain_offset((row, *[0] * (self.rows.rank - 1))) for row in rows]
