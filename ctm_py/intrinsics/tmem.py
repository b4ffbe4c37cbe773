"""The tensor memory (TMEM) of sm_100a: its allocation, and the ordering of the instructions that use it."""

from __future__ import annotations

from types import TracebackType

from cute_ir import KernelError
from cute_ir.atoms.tcgen05 import COLUMNS
from cute_ir.instructions import tcgen05
from cute_ir.ir import tmem
from cute_ir.ir.core import builder, when
from cute_ir.ir.memory import Pointer, read
from cute_ir.targets import TCGEN05
from cute_ir.types.dtypes import Uint32, as_dtype
from cute_ir.types.hints import DTypeLike, Index

from ..tracing.state import Immutable
from . import block, cluster, warp
from .mbarrier import Mbarrier
from .memory import allocate_shared, name_in_source

__all__ = ["TmemGuard", "fence_after_sync", "fence_before_sync", "sync"]


def fence_before_sync() -> None:
    """Orders this thread's earlier accesses to TMEM before its next arrival on a barrier."""
    tcgen05.FENCE_BEFORE_SYNC()


def fence_after_sync() -> None:
    """Orders this thread's later accesses to TMEM after its last wait on a barrier."""
    tcgen05.FENCE_AFTER_SYNC()


def sync(blocks: int = 1) -> None:
    """A barrier of the block, or for pairs of blocks of the cluster, that also orders accesses to TMEM."""
    fence_before_sync()
    (block if blocks == 1 else cluster).sync()
    fence_after_sync()


class TmemGuard(Immutable):
    """Holds the block's tensor memory from here to `free()`, or to the end of `with TmemGuard() as tmem:`.

    Every thread of the block must reach both. With `blocks=2`, pairs of blocks allocate together, and every thread of
    the cluster must. It takes as many columns as the kernel reserves from it, rounded up to a power of two.
    """

    def __init__(self, blocks: int = 1) -> None:
        target = builder().module.target
        if target not in TCGEN05:
            raise KernelError(f"{target} has no tensor memory", remedy=f"Build this for {TCGEN05}.")
        if blocks not in (1, 2):
            raise KernelError(f"tensor memory belongs to one block or to a pair, not to {blocks}")
        self.blocks = blocks
        self._allocation = tmem.TmemAllocation(name_in_source("tmem"), blocks)
        slot = allocate_shared(Uint32, 1, name=f"{self._allocation}.address")
        if blocks == 2:
            cluster.sync()  # the other block must have started
        tmem.allocate(self._allocation, slot, warp.index() == 0)
        sync(blocks)
        self._address = warp.uniform(read(slot)[0])

    @property
    def free_columns(self) -> int:
        """How many more the kernel can reserve."""
        return COLUMNS - self._allocation.reserved

    def reserve(self, dtype: DTypeLike, columns: int, name: str | None = None) -> Pointer:
        """So many columns of 32 bits in all 128 lanes, for the guard's whole life."""
        if type(columns) is not int or columns < 1:
            raise KernelError(f"tensor memory is reserved in a compile-time number of columns, not {columns!r}")
        return self._allocation.reserve(self._address, as_dtype(dtype), columns, name or name_in_source("tile"))

    def commit(self, barrier: Mbarrier, ranks: Index | None = None) -> None:
        """Arrives once on `barrier` when this warp's MMAs and copies to TMEM have finished. The whole warp calls it.

        `ranks` is a mask of the cluster's blocks to arrive in. It defaults to this block, or to both of its pair.
        """
        if ranks is None and self.blocks == 2:
            ranks = 3 << (cluster.rank() & -2)
        mask = () if ranks is None else (ranks,)
        with when(warp.elect()):
            tcgen05.commit(self.blocks, multicast=bool(mask))(barrier.pointer, *mask)

    def free(self) -> None:
        """Waits for all threads. Some thread must have waited for each MMA and copy by then."""
        sync(self.blocks)
        tmem.free(self._allocation, self._address, warp.index() == 0)

    def __enter__(self) -> TmemGuard:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.free()
