"""What a compiled kernel assumes of each argument, and the check that an argument keeps it."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple, cast

import numpy as np

from cute_ir.types.dtypes import DTYPES, NUMBERS, Float32, Float64, Scalar
from cute_ir.types.narrow_floats import largest_finite

from ..errors import LaunchError
from ..interop.arrays import ArrayView
from ..symbolic.symbols import FloatSymbol, as_integer, pinned

VECTOR_BYTES = 16
UNIT = 0  # in place of a stride's divisor: the stride is exactly 1
# Offsets up to here are 32-bit. The margin leaves room for a tile that overhangs the tensor.
LARGEST_NARROW_OFFSET = (1 << 31) - (1 << 24)
LARGEST_WIDE_OFFSET = 1 << 60


class TensorType(NamedTuple):
    """All that a kernel is specialised on. `strides` holds `UNIT`, or the elements that the stride is a multiple of."""

    dtype: str
    alignment: int
    strides: tuple[int, ...]
    index_bits: int
    writable: bool

    @staticmethod
    def of(view: ArrayView, writable: bool) -> TensorType:
        itemsize = view.itemsize
        vector = VECTOR_BYTES // itemsize
        strides = tuple([UNIT if stride == 1 else 1 if stride % vector else vector for stride in view.strides])
        alignment = itemsize if view.address % VECTOR_BYTES else VECTOR_BYTES
        return TensorType(view.dtype.short_name, alignment, strides, 64 if _needs_wide_offsets(view) else 32, writable)

    def check(self, name: str, view: ArrayView) -> None:
        if problem := self._problem(view):
            raise LaunchError(f"`{name}` {problem}")

    def _problem(self, view: ArrayView) -> str | None:
        if view.dtype.short_name != self.dtype:
            return f"holds {view.dtype.short_name}, but the kernel was built for {self.dtype}"
        if len(view.shape) != len(self.strides):
            return f"has {len(view.shape)} axes, but the kernel was built for {len(self.strides)}"
        if view.address % self.alignment and view.size:
            return f"must start at a multiple of {self.alignment} bytes"
        for axis, (stride, divisor) in enumerate(zip(view.strides, self.strides, strict=True)):
            if stride != 1 if divisor == UNIT else stride % divisor:
                wanted = "1" if divisor == UNIT else f"a multiple of {divisor}"
                return f"has the stride {stride} on axis {axis}, but the kernel was built for {wanted}"
        if self.index_bits == 32 and _needs_wide_offsets(view):
            return "is too large for the 32-bit offsets that the kernel was built for"
        if self.writable and not view.writable:
            return "is read-only, but the kernel writes to it"
        if self.writable and view.overlaps_itself():
            return f"overlaps itself (shape {view.shape}, strides {view.strides}), so the kernel's writes would race"
        return None


def _needs_wide_offsets(view: ArrayView) -> bool:
    reach, size = 0, 1
    for extent, stride in zip(view.shape, view.strides, strict=True):
        reach += (extent or 1) * abs(stride)
        size *= extent or 1
    return max(reach, size) > LARGEST_NARROW_OFFSET


def scalar_argument(name: str, dtype_name: str, value: Any) -> int | float:
    dtype = DTYPES[dtype_name]
    value = value.constant if isinstance(value, Scalar) else value
    if type(value) is FloatSymbol and dtype in (Float32, Float64) and value.fits_f32():
        return cast(float, value)
    value = pinned(value) if dtype.is_float else value
    if dtype.is_float and isinstance(value, NUMBERS):
        if dtype.is_narrow and abs(float(value)) > largest_finite(dtype):
            raise LaunchError(f"`{name}` is {value}, which does not fit a {dtype}")
        return float(value)
    if not isinstance(value, numbers.Integral | np.bool_):
        raise LaunchError(
            f"`{name}` must be {'a number' if dtype.is_float else 'an integer'}, not {type(value).__name__}"
        )
    if not dtype.min <= as_integer(value) <= dtype.max:
        raise LaunchError(f"`{name}` is {value}, which does not fit a {dtype}")
    return cast(int, as_integer(value))
