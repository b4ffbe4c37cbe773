"""cvt, between integers and floating-point formats of every width."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from .. import exact
from ..decoding import FLOATS, INTEGERS, Decoder, dtype_of, instruction
from ..formats import F32, FORMATS, TF32, UE8M0_VALUES, flush, to_bits, to_values, unpack
from ..machine import Step
from ..program import Array
from .floats import MODES, format_of, rectify, saturate

Function = Callable[..., Any]

_NARROW_PAIRS = {"e4m3x2": "b16", "e5m2x2": "b16", "e2m3x2": "b16", "e3m2x2": "b16", "ue8m0x2": "b16", "e2m1x2": "b8"}
_TYPES = (*INTEGERS, *FLOATS, *_NARROW_PAIRS, "tf32")
_TO_WHOLE: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _half_bits(name: str) -> int:
    return 4 if name == "e2m1x2" else 4 * dtype_of(_NARROW_PAIRS.get(name, name)).itemsize


def _reader(name: str, flushes: bool) -> Function:
    if name == "ue8m0x2":
        return UE8M0_VALUES.take
    if name in ("s64", "u64"):
        return exact.integer_to_odd
    if name in INTEGERS:
        return lambda values: values.astype(np.float64)
    form = format_of(name)
    return lambda bits: to_values(flush(bits, form) if flushes and form is F32 else bits, form)


def _to_scale(values: Array, mode: str, finite: bool) -> Array:
    """ue8m0 is an exponent alone: it has no sign and no zero."""
    fraction, exponent = np.frexp(np.clip(np.abs(values), 2.0**-127, 2.0**128))
    code = exponent + 126 + ((fraction > 0.5) & (mode == "rp"))
    return np.where(np.isnan(values), 255, np.minimum(code, 255 - finite)).astype(np.uint8)


def _writer(decoder: Decoder, name: str, mode: str, flushes: bool) -> Function:
    finite = decoder.flag("satfinite")
    clamp: Function = saturate if decoder.flag("sat") else rectify if decoder.flag("relu") else np.asarray
    if name == "ue8m0x2":
        return lambda values: _to_scale(values, mode, finite)
    if name == "tf32":
        return lambda values: to_bits(clamp(values), TF32, mode, finite) << 13
    form = format_of(name)
    if flushes and form is F32:
        return lambda values: flush(to_bits(clamp(values), form, mode, finite), form)
    return lambda values: to_bits(clamp(values), form, mode, finite)


def _to_integer(values: Array, result: str, source: str) -> Array:
    dtype = dtype_of(result)
    limits = np.iinfo(dtype)
    too_large = values >= float(limits.max + 1)
    whole = np.where(
        too_large, dtype.type(limits.max), np.fmax(np.where(too_large, 0, values), limits.min).astype(dtype)
    )
    nan = 1 << (limits.bits - 1) if source == "f64" or limits.bits == 64 else 0
    return np.where(np.isnan(values), np.array(nan, np.uint64).astype(dtype), whole)


def _between_integers(decoder: Decoder, result: str, source: str) -> Step:
    dtype, ours, theirs = dtype_of(result), np.iinfo(dtype_of(result)), np.iinfo(dtype_of(source))
    if decoder.flag("sat"):
        low, high = max(ours.min, theirs.min), min(ours.max, theirs.max)
        return decoder.compute(lambda values: np.clip(values, low, high).astype(dtype), result, [source])
    return decoder.compute(lambda values: values.astype(dtype), result, [source])


def _wide_integer_to_double(values: Array, mode: str) -> Array:
    if mode == "rn":
        return values.astype(np.float64).view(np.uint64)
    return np.array([exact.round_fraction(Fraction(value), mode) for value in values.tolist()]).view(np.uint64)


@instruction("cvt")
def _convert(decoder: Decoder) -> Step:
    result, source = decoder.need(*_TYPES), decoder.need(*_TYPES)
    if result in INTEGERS and source in INTEGERS:
        return _between_integers(decoder, result, source)
    flushes, mode = decoder.flag("ftz"), decoder.take(*MODES, "rna") or "rn"
    if result == "f64" and source in ("s64", "u64"):
        return decoder.compute(lambda values: _wide_integer_to_double(values, mode), result, [source])
    read, to_whole = _reader(source, flushes), _TO_WHOLE.get(decoder.take(*_TO_WHOLE), np.asarray)
    if result in INTEGERS:
        decoder.flag("sat")
        return decoder.compute(lambda bits: _to_integer(to_whole(read(bits)), result, source), result, [source])
    write = _writer(decoder, result, mode, flushes)
    if not result.endswith("x2"):
        return decoder.compute(lambda bits: write(to_whole(read(bits))), result, [source])
    container, shift = _NARROW_PAIRS.get(result, result), _half_bits(result)

    def pair(high: Array, low: Array) -> Any:
        return write(read(high)).astype(np.uint32) << shift | write(read(low))

    if source in FORMATS:
        return decoder.compute(pair, container, [source, source])
    width = _half_bits(source)
    return decoder.compute(
        lambda both: pair(*unpack(both[:, None], width).T[::-1]), container, [_NARROW_PAIRS.get(source, source)]
    )


@instruction("cvt.pack.sat")
def _pack_integers(decoder: Decoder) -> Step:
    name = decoder.need("u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2")
    decoder.ignore(("s32", "b32"))
    bits = int(name[1:])
    low = -(1 << bits - 1) if name[0] == "s" else 0

    def function(a: Array, b: Array, rest: Any = 0) -> Any:
        first, second = (np.clip(each, low, low + (1 << bits) - 1) & (1 << bits) - 1 for each in (a, b))
        return rest << 2 * bits | first << bits | second

    return decoder.compute(function, "s32", ["s32"] * (len(decoder.operands) - 1))
