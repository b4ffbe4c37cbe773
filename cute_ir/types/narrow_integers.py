"""Conversions of Int4 and Uint4, one value at a time. `unpacking` has the fast way to 16-bit floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .arithmetic import as_scalar, assume, convert, maximum, minimum
from .bits import code_of, from_code
from .dtypes import DType, Int32, Scalar


def encode(values: Sequence[Any], dtype: DType) -> list[Scalar]:
    """As to any integer type, integers wrap and floats saturate."""

    def whole(value: Scalar) -> Scalar:
        number = convert(value, Int32)
        return minimum(maximum(number, dtype.min), dtype.max) if value.is_float else number

    return [from_code(whole(as_scalar(value)), dtype) for value in values]


def decode(values: Sequence[Scalar]) -> list[Scalar]:
    """As Int32."""
    codes = [Int32(code_of(value)) for value in values]
    return [assume((code ^ 8) - 8, low=-8, high=7) for code in codes] if values[0].is_signed else list(codes)
