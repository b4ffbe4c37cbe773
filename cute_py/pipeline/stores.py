"""Stores through shared memory for targets without TMA."""

from __future__ import annotations

import ctm_py as ctm
from ctm_py import DTypeLike
from ctm_py.intrinsics.memory import name_in_source
from cute_layout import ComposedLayout, Layout

from ..copies.threads import cooperative_copy
from ..mma.operands import staged_layout
from ..mma.tiled import TiledMma
from ..tensor.allocation import shared_tensor
from ..tensor.tensor import TensorMut
from .rings import Cursor, _Sending, _stage_of


@ctm.traced
class StorePipeline:
    """As `TmaStorePipeline`, but the writers copy each buffer out themselves, in whole vectors.

    Two buffers take turns, so the barrier before one's copy also frees the other.
    """

    def __init__(self, dtype: DTypeLike, layout: Layout | ComposedLayout, writers: TiledMma) -> None:
        self.writers, self.filling = writers, Cursor(2)
        self.ring = shared_tensor(dtype, staged_layout(layout, 2, dtype=dtype), name=name_in_source("stores"))

    def send(self, destination: TensorMut) -> _Sending:
        """`with pipeline.send(tile) as buffer:` gives a free buffer, and stores it to `tile` when the block ends."""
        return _Sending(self, destination)

    def acquire(self) -> TensorMut:
        return _stage_of(self.ring, self.filling.index)

    def commit(self, destination: TensorMut) -> None:
        self.writers.sync()
        cooperative_copy(self.acquire(), destination, self.writers.threads)
        self.filling = self.filling.next()

    def drain(self) -> None:
        """Nothing is left in flight."""
