"""The block that a thread belongs to."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from cute_ir import KernelError
from cute_ir.instructions import barriers, threads
from cute_ir.ir.core import builder
from cute_ir.types.arithmetic import assume
from cute_ir.types.dtypes import Int32, Scalar
from cute_ir.types.hints import Condition, Index

from .coordinates import axis_name, read_register

__all__ = ["NamedBarrier", "count", "index", "size", "sm", "sync"]


def index(axis: int = 0) -> Int32:
    """Its position in the grid."""
    return read_register(f"ctaid.{axis_name(axis)}", 0, 65534 if axis else Int32.max - 1)


def size(axis: int | None = None) -> int:
    """Its threads along an axis, or in all."""
    shape = builder().module.block_shape
    return math.prod(shape) if axis is None else shape["xyz".index(axis_name(axis))]


def sm() -> Int32:
    """The number of the SM that it runs on now. The numbers may have gaps, and so reach `ctm.multiprocessors()`."""
    return Int32(assume(threads.SM_NUMBER(), low=0))


def sync() -> None:
    """Waits for all its threads, and makes their earlier writes visible to each other."""
    barriers.SYNC_BLOCK()


def count(condition: Condition | Index) -> Int32:
    """A `sync` that returns the number of threads in which the condition holds."""
    holding: Int32 = barriers.SYNC_AND_COUNT(condition)
    return assume(holding, low=0, high=size())


@dataclass(frozen=True, eq=False)
class NamedBarrier:
    """A barrier for `threads` of the block's threads, in whole warps.

    `number` is 1 to 15: `ctm.block.sync` uses 0, and `ctm.warpgroup.sync` uses 15 - g for warpgroup g.
    """

    number: Index
    threads: Index

    def __post_init__(self) -> None:
        if not isinstance(self.number, Scalar) and self.number not in range(1, 16):
            raise KernelError(f"a named barrier's number is 1 to 15, not {self.number!r}")
        if not isinstance(self.threads, Scalar) and self.threads not in range(32, 1025, 32):
            raise KernelError(f"a named barrier counts whole warps, so 32 to 1024 threads, not {self.threads!r}")

    def _operands(self) -> tuple[Any, Any]:
        if not isinstance(self.threads, Scalar) and self.threads >= size() + 32:
            raise KernelError(f"this barrier waits for {self.threads} threads, but the block has {size()}")
        return self.number, self.threads

    def sync(self) -> None:
        """Arrives, and waits for the others."""
        barriers.SYNC_NAMED(*self._operands())

    def arrive(self) -> None:
        """Counts this warp in and publishes its writes, without waiting."""
        barriers.ARRIVE_NAMED(*self._operands())
