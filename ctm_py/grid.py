"""The grid of blocks."""

from __future__ import annotations

from cute_ir.dtypes import Int32, Scalar

from .coordinates import axis_name, read_register

__all__ = ["size"]


def size(axis: int = 0) -> Scalar:
    """The number of blocks along an axis."""
    return read_register(f"nctaid.{axis_name(axis)}", 1, 65535 if axis else Int32.max)
