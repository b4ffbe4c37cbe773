"""A ring between threads that use ordinary loads and stores on both sides."""

from __future__ import annotations

import ctm_py as ctm

from ..mma.interface import TileSpec
from ..mma.tiled import TiledMma
from .rings import LoadPipeline, _thread_count


@ctm.traced
class ThreadPipeline(LoadPipeline):
    """`producers` threads fill stages by ordinary stores, and `consumers` read them by ordinary loads.

    Both are a `TiledMma` or a number of threads. It has no proxy fence, so its steps are cheap even between wgmmas.
    Every thread of the block must reach the constructor, and then `ctm.block.sync()`.
    """

    def __init__(self, stages: int, producers: TiledMma | int, consumers: TiledMma | int, **tiles: TileSpec) -> None:
        self._allocate(stages, tiles, counts_bytes=False)
        self._initialise(
            _thread_count(producers, "producers") // ctm.warp.SIZE, _thread_count(consumers, "consumers"), 1
        )

    def _on_commit(self) -> None:
        ctm.warp.sync()
        if ctm.warp.lane() == 0:
            self.full[self.filling.index].arrive()
