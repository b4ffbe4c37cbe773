"""A fixed order for CTAs that add to the same global memory, so that the sum has the same bits in every run."""

from __future__ import annotations

import ctm_py as ctm

from ..tensor.tensor import TensorMut


@ctm.traced
class Turn:
    """`counters[index]`, which starts at 0, says whose turn it is. A whole warp calls `wait`, stores, and `pass_on`.

    Both cover ordinary accesses and the warp's committed TMA stores. Wait only for CTAs that are known to have started.
    """

    def __init__(self, counters: TensorMut, index: ctm.Index) -> None:
        self.counters, self.index = counters, index

    def wait(self, number: ctm.Index) -> None:
        """Until so many have passed it on."""
        while ctm.atomic.load(self.counters, self.index) < number:
            pass
        if ctm.target().supports("tma"):
            ctm.fence.async_global()

    def pass_on(self) -> None:
        if ctm.target().supports("tma"):
            ctm.tma.wait_stores(0)
            ctm.fence.async_global()
        ctm.warp.sync()
        if ctm.warp.lane() == 0:
            ctm.atomic.add(self.counters, self.index, 1, order="release")
