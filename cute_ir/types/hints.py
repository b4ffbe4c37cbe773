"""For annotations: what may stand where a kernel takes a number or an element type."""

from __future__ import annotations

from typing import TypeAlias

from .dtypes import DTypeLike, NumberLike, Scalar, ScalarT

__all__ = ["Condition", "DTypeLike", "Index", "Number", "NumberLike", "ScalarT"]

Index: TypeAlias = int | Scalar
"""An integer, Python's or a run-time one."""

Number: TypeAlias = int | float | Scalar
"""A number, Python's or a run-time one."""

Condition: TypeAlias = bool | Scalar
"""A truth value, Python's or a run-time one."""
