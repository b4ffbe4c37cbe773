"""The grid of blocks."""

from __future__ import annotations

from cute_ir.instructions import threads
from cute_ir.ir.core import builder
from cute_ir.types.dtypes import Int32

from .coordinates import axis_name, read_register

__all__ = ["launch_dependents", "size", "wait_for_previous"]


def size(axis: int = 0) -> Int32:
    """The number of blocks along an axis."""
    return read_register(f"nctaid.{axis_name(axis)}", 1, 65535 if axis else Int32.max)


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
