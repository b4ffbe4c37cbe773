"""Floating-point formats, from fp4 to fp64: bits to float64 values and back, under every rounding mode."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from .program import Array


@dataclass(frozen=True)
class Format:
    """`specials` is "ieee" for infinities and NaNs, "nan" if only all ones is NaN, or "none"."""

    exponent: int
    mantissa: int
    specials: str = "ieee"

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def sign(self) -> int:
        return 1 << (self.bits - 1)

    @functools.cached_property
    def storage(self) -> np.dtype[Any]:
        return np.dtype(f"u{next(size for size in (1, 2, 4, 8) if 8 * size >= self.bits)}")

    @property
    def min_exponent(self) -> int:
        return 2 - (1 << (self.exponent - 1))

    @property
    def infinity(self) -> int:
        return self.sign - (1 << self.mantissa)

    @property
    def largest(self) -> int:
        return {"ieee": self.infinity, "nan": self.sign - 1, "none": self.sign}[self.specials] - 1


F16, BF16, TF32, F32, F64 = Format(5, 10), Format(8, 7), Format(8, 10), Format(8, 23), Format(11, 52)
FORMATS = {
    "f16": F16,
    "bf16": BF16,
    "f32": F32,
    "f64": F64,
    "e4m3": Format(4, 3, "nan"),
    "e5m2": Format(5, 2),
    "e2m3": Format(2, 3, "none"),
    "e3m2": Format(3, 2, "none"),
    "e2m1": Format(2, 1, "none"),
}
UE8M0_VALUES = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)


@functools.cache
def _values(form: Format) -> Array:
    """The value of every code, and again for each setting of the container's unused bits."""
    codes = np.arange(1 << 8 * form.storage.itemsize)
    magnitude = codes & (form.sign - 1)
    exponent, fraction = magnitude >> form.mantissa, magnitude & ((1 << form.mantissa) - 1)
    significand = np.where(exponent > 0, fraction + (1 << form.mantissa), fraction).astype(np.float64)
    values: Array = np.ldexp(significand, np.maximum(exponent, 1) - 1 + form.min_exponent - form.mantissa)
    values[magnitude > form.largest] = np.nan
    if form.specials == "ieee":
        values[magnitude == form.infinity] = np.inf
    values[codes & form.sign != 0] *= -1
    return values


def to_values(bits: Array, form: Format) -> Array:
    if form.bits <= 16:
        values: Array = _values(form).take(bits)
        return values
    return np.array(bits.view(np.float32 if form is F32 else np.float64), np.float64)


def flush(bits: Array, form: Format) -> Array:
    """Subnormals become zeros of their sign."""
    return np.where(bits & form.infinity, bits, bits & form.sign)


def to_bits(values: Array, form: Format, mode: str = "rn", finite: bool = False) -> Array:
    """Rounds float64 values. With `finite`, or if the format has no infinity, overflow gives the largest number."""
    if form is F64:
        return values.view(np.uint64)
    if mode == "rn" and not finite and (form is F32 or form is F16):
        bits = values.astype(np.float32 if form is F32 else np.float16).view(form.storage)
    else:
        bits = _round(values, form, mode, finite or form.specials != "ieee")
    bits[np.isnan(values)] = form.sign - 1
    return bits


def _round(values: Array, form: Format, mode: str, finite: bool) -> Array:
    negative = np.signbit(values)
    magnitude = np.fmin(np.abs(values), 2.0**200)
    exponent = np.frexp(np.maximum(magnitude, 2.0**form.min_exponent))[1] - 1
    scaled = np.ldexp(magnitude, form.mantissa - exponent)
    outward: Any = True
    if mode == "rn":
        whole = np.rint(scaled)
    elif mode == "rna":
        whole = np.floor(scaled + 0.5)
    else:
        outward = negative if mode == "rm" else ~negative & (mode == "rp")
        whole = np.where(outward, np.ceil(scaled), np.floor(scaled))
    # A carry out of the significand lands in the exponent field, where it belongs.
    code = ((exponent.astype(np.int64) - form.min_exponent) << form.mantissa) + whole.astype(np.int64)
    limit = form.largest if finite else form.largest + (outward | np.isinf(values))
    bits: Array = np.minimum(code, limit) + negative * form.sign
    return bits.astype(form.storage)


def unpack(words: Array, bits: int) -> Array:
    """Splits each unsigned item along the last axis into fields of `bits`, lowest first."""
    if bits >= 8:
        return np.ascontiguousarray(words).view(f"u{bits // 8}")
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields: Array = (unpack(words, 8)[..., None] >> shifts) & ((1 << bits) - 1)
    return fields.reshape(*words.shape[:-1], -1)


def element_values(codes: Array, type_name: str) -> Array:
    """The float64 values of a matrix operand's elements."""
    if type_name == "tf32":
        return to_values(codes & np.uint32(0xFFFFE000), F32)
    if type_name == "ue8m0":
        return UE8M0_VALUES.take(codes)
    if type_name == "ue4m3":
        return to_values(codes & 0x7F, FORMATS["e4m3"])
    if type_name in FORMATS:
        return to_values(codes, FORMATS[type_name])
    values, half = codes.astype(np.float64), 1 << (int(type_name[1:]) - 1)
    return np.where(values >= half, values - 2 * half, values) if type_name[0] == "s" else values


def accumulator_codes(values: Array, type_name: str, saturate: bool = False) -> Array:
    """Rounds the float64 results of a matrix product."""
    if type_name != "s32":
        return to_bits(values, FORMATS[type_name])
    return (np.clip(values, -(2**31), 2**31 - 1) if saturate else values).astype(np.int64).astype(np.uint32)
