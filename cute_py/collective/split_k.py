"""Schedulers that give parts of one tile's K to several CTAs, and add up their accumulators in a fixed order."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import ctm_py as ctm
import cute_layout as cl

from ..mma.interface import Subtile
from ..tensor.allocation import shared_tensor
from ..tensor.fragment import Fragment
from .accumulator import Accumulator
from .product import Index
from .schedulers import PersistentTiles

VECTOR = 4  # floats in one access


class KPart(NamedTuple):
    """So many k-tiles of a tile, from `first` on. `position` is the tile's place in the order of the tiles."""

    tile: tuple[Index, ...]
    first: Index
    k_tiles: Index
    position: Index


class KSplit(abc.ABC):
    """A scheduler of `KPart`s. `Mainloop.run` fetches each part, and gives the epilogue each tile once, whole."""

    @abc.abstractmethod
    def __iter__(self) -> ctm.Range: ...

    def begin(self, wait: Callable[[], None]) -> None:  # noqa: B027  (not every split has something to prepare)
        """The consumers' first step. They call `wait` before they touch global memory."""

    @abc.abstractmethod
    def reduce(self, part: KPart, acc: Accumulator) -> bool | ctm.Bool:
        """All consumers call it after each part. It is true in the one CTA whose `acc` now holds the whole tile."""


@ctm.traced
def final_subtiles(acc: Accumulator, columns: int) -> list[Subtile]:
    """Of every product, once the last MMA has ended. `columns` is the MMA's N."""
    if acc.products[0].space == "register":
        acc.mma.wait()  # `acc.wait()` also frees a stage, which is left to the end of every path
    width = math.lcm(math.gcd(columns, 32), acc.mma.subtile_unit[1])
    return [subtile for product in acc.products for subtile in acc.mma.subtiles(product, width)]


@ctm.traced
class ClusterSplitK(KSplit):
    """A cluster for each tile, whose CTAs take equal parts of K. `Mainloop.cluster_split_k` makes one.

    The others send their accumulators to the shared memory of the first, which adds them in the order of their ranks.
    """

    def __init__(self, tiles: PersistentTiles, k_tiles: Index, shape: Sequence[int], threads: int) -> None:
        self.tiles, self.k_tiles, self.splits = tiles, k_tiles, ctm.cluster.size()
        self._columns, self._threads, self._size = shape[1], threads, math.prod(shape)
        self._each = ctm.on_host(ctm.Int32(cl.ceil_div(k_tiles, self.splits)))
        layout = (VECTOR, threads, self._size // (VECTOR * threads), self.splits - 1)
        self._received = shared_tensor(ctm.Float32, layout, name="partials")
        self._full = ctm.Mbarrier.allocate(1, "partials.full")
        if ctm.thread.index() == 0:
            self._full.init(1)
            ctm.fence.mbarrier_init()

    def grid(self) -> Index:
        return self.tiles.count * self.splits

    def _part(self, position: Index) -> KPart:
        first = ctm.cluster.rank() * self._each  # a part that lies past the end of K takes one k-tile of zeros
        return KPart(self.tiles.tile_at(position), first, max(min(self.k_tiles - first, self._each), 1), position)

    def __iter__(self) -> ctm.Range:
        position = ctm.cluster.index()
        return ctm.runtime_range(position, min(position + 1, self.tiles.count), unroll=1).map(self._part)

    def reduce(self, part: KPart, acc: Accumulator) -> ctm.Bool:
        rank, thread, subtiles = ctm.cluster.rank(), ctm.thread.index(), final_subtiles(acc, self._columns)
        vectors = subtiles[0].holders[1].size() // VECTOR
        if rank > 0:
            for index, subtile in enumerate(subtiles):
                values = list(subtile.values())
                for vector in ctm.static_range(vectors):
                    place, sent = (0, thread, index * vectors + vector, rank - 1), values[vector * VECTOR :][:VECTOR]
                    ctm.cluster.store_async(self._received, place, sent, 0, self._full)
        else:
            if thread == 0:
                self._full.arrive(expect_bytes=self._size * (self.splits - 1) * 4)
            self._full.wait(0)
            for index, subtile in enumerate(subtiles):
                total = subtile.values()
                for sender in ctm.static_range(self.splits - 1):
                    came = self._received[None, thread, None, sender].local_tile((VECTOR, vectors), (0, index))
                    total += Fragment(came.load(), total.shape)
                subtile.registers.store(total)
        return ctm.Bool(rank == 0)
