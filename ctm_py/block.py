"""The block that a thread belongs to."""

from __future__ import annotations

import math

from cute_ir.core import builder
from cute_ir.dtypes import Int32, Scalar
from cute_ir.instructions import barriers

from .coordinates import axis_name, read_register

__all__ = ["index", "size", "sync"]


def index(axis: int = 0) -> Scalar:
    """Its position in the grid."""
    return read_register(f"ctaid.{axis_name(axis)}", 0, 65534 if axis else Int32.max - 1)


def size(axis: int | None = None) -> int:
    """Its threads along an axis, or in all."""
    shape = builder().module.block_shape
    return math.prod(shape) if axis is None else shape["xyz".index(axis_name(axis))]


def sync() -> None:
    """Waits for all its threads, and makes their earlier writes visible to each other."""
    barriers.SYNC_BLOCK()
