"""The grid of blocks."""

from __future__ import annotations

from cute_ir.instructions import barriers, threads
from cute_ir.ir.core import builder, when
from cute_ir.types.arithmetic import select
from cute_ir.types.dtypes import Bool, Int32, Uint32

from . import block, thread
from .coordinates import axis_name, read_register

__all__ = ["launch_dependents", "size", "sync", "wait_for_previous"]


def size(axis: int = 0) -> Int32:
    """The number of blocks along an axis."""
    return read_register(f"nctaid.{axis_name(axis)}", 1, 65535 if axis else Int32.max)


def sync() -> None:
    """Waits for every thread of the grid, and makes their earlier writes visible to each other.

    A kernel that calls this is launched as a cooperative one, so its grid is at most `ctm.resident_blocks()`.
    """
    builder().module.cooperative = True
    block.sync()
    is_first = Bool(block.index(0) | block.index(1) | block.index(2) == 0)
    others = Uint32(size(0)) * Uint32(size(1)) * Uint32(size(2)) - 1
    share = select(is_first, Uint32(1 << 31) - others, Uint32(1))  # together, the counter's top bit
    with when(Bool(thread.index() == 0)):
        barriers.MEET_GRID(share)
    block.sync()


def wait_for_previous() -> None:
    """Waits until the kernel before this one in the stream has ended and its writes are visible.

    A kernel that calls this is launched as a dependent: it may start early, so until this call it must touch no global
    memory that the previous kernel writes, and write none that it reads. Kernels before that one have ended, unless it
    is itself a dependent that calls `launch_dependents`, or ends, before its own wait. No library kernel does.
    """
    builder().module.dependent = True
    threads.WAIT_FOR_PREVIOUS_GRID()


def launch_dependents() -> None:
    """Lets a dependent kernel start once every block has called this or ended. It publishes no writes.

    In a kernel that calls `wait_for_previous`, call this after that. Otherwise the next kernel can start while the
    previous one still runs, and must keep off that one's memory too until its own wait.
    """
    threads.LAUNCH_DEPENDENTS()
