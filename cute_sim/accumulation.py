"""How an MMA adds up its products: in float64, or as Hopper's tensor cores do.

Hopper adds all the products of one instruction and the accumulator in one step. The products are exact. Each term is
cut, toward zero, to a fixed number of bits below the largest term's exponent, and the cut terms are summed exactly.
With the 13 bits of fp8:

    256 × 1  +  0.0625 × 0.25  +  1.125 × 0.0625
    256      +  0              +  0.0625             each cut to a multiple of 2⁸⁻¹³

A product's exponent is the sum of its factors', although its significand may reach 4. The sum is then cut to f32 (to
13 bits, from fp8), or rounded to the nearest f16. It is never -0.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

import numpy as np

from .errors import Fault, unsupported
from .formats import F16, F32, FORMATS, TF32, Format, to_bits, to_values
from .program import Array

Accumulation = Literal["f64", "hopper"]
ACCUMULATIONS = get_args(Accumulation)

_FP8 = ("e4m3", "e5m2")
_HOPPER_INPUTS = {"tf32": TF32} | {name: FORMATS[name] for name in ("f16", "bf16", *_FP8)}
_BITS, _FP8_BITS = 25, 13
_NO_EXPONENT = -500  # of a zero, which takes no part in the alignment


class Types(NamedTuple):
    a: str
    b: str
    c: str
    d: str

    @property
    def are_cut(self) -> bool:
        """Integers and f64 are not."""
        return self.a in _HOPPER_INPUTS


def not_on_hopper(opcode: str) -> Fault:
    return unsupported(f"Hopper's accumulation in `{opcode}`, which Hopper does not have. Build the kernel for sm_90a")


def _exponents(values: Array, form: Format) -> Array:
    exponents = np.maximum(np.frexp(values)[1] - 1, form.min_exponent)
    return np.where(values == 0, _NO_EXPONENT, exponents).astype(np.int16)


def _cut(values: Array, bits: int) -> Array:
    """To `bits` of fraction, in the range of f32."""
    unit = np.ldexp(1.0, _exponents(values, F32) - bits)
    cut: Array = np.trunc(values / unit) * unit
    return cut


def _fused(a: Array, b: Array, c: Array, types: Types, bits: int) -> Array:
    """`a @ b.T + c` over the last two axes, as values that the type of the result holds exactly."""
    a, b = np.moveaxis(a, -1, 0)[..., :, None], np.moveaxis(b, -1, 0)[..., None, :]
    top = _exponents(c, FORMATS[types.c])
    for left, right in zip(_exponents(a, _HOPPER_INPUTS[types.a]), _exponents(b, _HOPPER_INPUTS[types.b]), strict=True):
        np.maximum(top, left + right, out=top)
    scale = np.ldexp(1.0, bits - top)
    total = np.trunc(c * scale)
    for left, right in zip(a, b, strict=True):
        total += np.trunc(left * right * scale)
    total /= scale
    return _rounded(total if types.d == "f16" else _cut(total, min(bits, F32.mantissa)), types.d) + 0.0


def _rounded(values: Array, name: str) -> Array:
    form = F16 if name == "f16" else F32
    return to_values(to_bits(values, form), form)


def hopper_wgmma(a: Array, b: Array, c: Array, types: Types) -> Array:
    return _fused(a, b, c, types, _FP8_BITS if types.a in _FP8 else _BITS)


def hopper_mma_sync(a: Array, b: Array, c: Array, types: Types) -> Array:
    """There is no such instruction for fp8. ptxas makes two f16 MMAs of it, and adds the accumulator last."""
    if types.a not in _FP8:
        return _fused(a, b, c, types, _BITS)
    total, is_low_half = np.zeros_like(c), np.arange(a.shape[-1]) % 4 < 2
    for half in (is_low_half, ~is_low_half):
        total = _fused(a[..., half], b[..., half], total, Types("f16", "f16", types.d, types.d), _BITS)
    return _rounded(total + c, types.d)
