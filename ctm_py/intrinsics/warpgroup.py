"""Four neighbouring warps, the unit of Hopper's MMA."""

from __future__ import annotations

from cute_ir import KernelError
from cute_ir.instructions import barriers, threads, wgmma
from cute_ir.ir import tensor_ops
from cute_ir.ir.core import builder
from cute_ir.types.dtypes import Int32

from . import thread, warp

__all__ = ["SIZE", "grow_registers", "index", "mma_commit", "mma_fence", "mma_wait", "shrink_registers", "sync"]

SIZE = 128


def index() -> Int32:
    """The warpgroup's position in its block. The whole warp must call it."""
    return warp.uniform(thread.index() // SIZE)


def sync() -> None:
    """A barrier among its threads. Warpgroup g uses the named barrier 15 - g."""
    barriers.SYNC_NAMED(15 - thread.index() // SIZE, SIZE)


def _set_registers(direction: str, count: int) -> None:
    if type(count) is not int or count % 8 or not 24 <= count <= 256:
        raise KernelError(f"a thread's registers are a multiple of 8 from 24 to 256, not {count!r}")
    module = builder().module
    module.min_resident_blocks = module.min_resident_blocks or 1  # without a cap at entry, ptxas drops the instruction
    threads.set_max_registers(direction, count)()


def shrink_registers(count: int) -> None:
    """Keeps `count` registers per thread, and gives the rest to the block."""
    _set_registers("dec", count)


def grow_registers(count: int) -> None:
    """Waits until the block has enough free registers for `count` per thread, and takes them."""
    _set_registers("inc", count)


def mma_fence() -> None:
    """Orders this warpgroup's earlier register accesses before the MMAs that follow."""
    tensor_ops.wgmma_fence()


def mma_commit() -> None:
    """Makes a group of the MMAs issued since the last one."""
    wgmma.COMMIT()


def mma_wait(pending: int = 0) -> None:
    """Waits until at most `pending` groups of MMAs are in flight."""
    tensor_ops.wgmma_wait(pending.__index__())
