"""A thread's coordinates."""

from __future__ import annotations

from typing import Any

from cute_ir.ir.core import define
from cute_ir.types.dtypes import Int32, Int64, Scalar

from . import block
from .coordinates import axis_name, read_register

__all__ = ["index", "index_1d", "index_2d"]


def index(axis: int | None = None) -> Int32:
    """Its position in its block along an axis, or with all axes counted through and x fastest."""
    if axis is None:
        return index(0) + block.size(0) * (index(1) + block.size(1) * index(2))
    return read_register(f"tid.{axis_name(axis)}", 0, block.size(axis) - 1)


def index_1d() -> Int64:
    """Its position in a one-dimensional grid, as an Int64 so that no size overflows it."""
    return _named(Int64(block.index()) * block.size() + index(), "1d")


def index_2d() -> tuple[Int64, Int64]:
    """Its (row, column) in a two-dimensional grid, where rows go along y and columns along x."""
    row, column = (Int64(block.index(axis)) * block.size(axis) + index(axis) for axis in (1, 0))
    return _named(row, "row"), _named(column, "column")


def _named(position: Scalar, name: str) -> Int64:
    return define(Int64.unknown(position.divisor, position.low, position.high), "alias", position, coordinate=name)


def coordinate_name(value: Any) -> str | None:
    """Which result of `index_1d` or `index_2d` this is, if it is one."""
    return value.op.attrs.get("coordinate") if isinstance(value, Scalar) and value.op else None
