"""Floating-point arithmetic. An approximate instruction gives the correctly rounded result."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import exact
from ..decoding import FLOATS, Decoder, instruction
from ..formats import F32, F64, FORMATS, Format, flush, to_bits, to_values, unpack
from ..machine import Step
from ..program import Array

Function = Callable[..., Any]
MODES = ("rn", "rz", "rm", "rp")

# Each takes the rounding mode and float64 values, and gives a result that a narrower format can round again.
_NARROW: dict[str, Function] = {
    "add": lambda mode, a, b: a + b if mode == "rn" else exact.sum_to_odd(a, b, mode),
    "sub": lambda mode, a, b: a - b if mode == "rn" else exact.sum_to_odd(a, -b, mode),
    "mul": lambda mode, a, b: a * b,
    "fma": lambda mode, a, b, c: exact.sum_to_odd(a * b, c, mode),
    "div": lambda mode, a, b: a / b,
    "rcp": lambda mode, a: 1 / a,
    "sqrt": lambda mode, a: np.sqrt(a),
}
_APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}
_EXACT: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda a: 1 / a,
    "sqrt": exact.square_root,
}
_NATIVE: dict[str, Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_CLASSES: dict[str, Function] = {
    "finite": lambda value, tiny: np.isfinite(value),
    "infinite": lambda value, tiny: np.isinf(value),
    "number": lambda value, tiny: ~np.isnan(value),
    "notanumber": lambda value, tiny: np.isnan(value),
    "normal": lambda value, tiny: np.isfinite(value) & ((np.abs(value) >= tiny) | (value == 0)),
    "subnormal": lambda value, tiny: (np.abs(value) < tiny) & (value != 0),
}


def format_of(name: str) -> Format:
    return FORMATS[name.removesuffix("x2")]


def saturate(values: Array) -> Array:
    return np.where(values > 0, np.minimum(values, 1), 0.0)


def rectify(values: Array) -> Array:
    return np.where(values <= 0, 0.0, values)


def _on_bits(decoder: Decoder, name: str, function: Function) -> Step:
    """Applies `function` to the operands' bits, to both halves of a packed type, and flushes them under `.ftz`."""
    form, flushes = format_of(name), decoder.flag("ftz")

    def flushing(*operands: Array) -> Array:
        return flush(function(*(flush(operand, form) for operand in operands)), form)

    scalar = flushing if flushes else function

    def packed(*operands: Array) -> Any:
        return scalar(*(unpack(operand, form.bits) for operand in operands)).view(operands[0].dtype)

    return decoder.compute(packed if name.endswith("x2") else scalar, name, [name] * (len(decoder.operands) - 1))


def _on_values(decoder: Decoder, name: str, mode: str, function: Function) -> Step:
    form = format_of(name)
    clamp = saturate if decoder.flag("sat") else rectify if decoder.flag("relu") else np.asarray
    return _on_bits(
        decoder, name, lambda *bits: to_bits(clamp(function(*(to_values(each, form) for each in bits))), form, mode)
    )


def _double(operation: str, mode: str, *operands: Array) -> Array:
    if operation == "fma":
        a, b, c = operands
        return exact.fma64(a, b, c, mode)
    result: Array = _NARROW[operation]("rn", *operands)
    if mode == "rm" and operation in ("add", "sub"):
        result = np.where(result == 0, _NARROW[operation](mode, *operands), result)
    if mode == "rn":
        return result
    return exact.by_fractions(_EXACT[operation], mode, result, np.ones(len(result), np.bool_), *operands)


def _native_single(function: Function) -> Function:
    def single(a: Array, b: Array) -> Array:
        result = function(a.view(np.float32), b.view(np.float32))
        bits: Array = result.view(np.uint32)
        bits[np.isnan(result)] = F32.sign - 1
        return bits

    return single


def _upper_word(function: Function) -> Function:
    """The gross approximations in f64 read and write only the upper 32 bits."""
    upper = np.uint64(0xFFFFFFFF << 32)

    def gross(bits: Array) -> Array:
        result = function(to_values(bits & upper, F64))
        return np.where(np.isnan(result), np.uint64(0x7FFFFFFF << 32), to_bits(result, F64) & upper)

    return gross


def _flushed_if_tiny(quotient: Array, mode: str) -> Array:
    """Hardware flushes a quotient that is subnormal at full precision, even if it would round up to a normal f32."""
    doubled = to_values(to_bits(2 * quotient, F32, mode), F32)
    return np.where(np.abs(doubled) < 2.0**-125, np.copysign(0, quotient), quotient)


def _mixed_precision(decoder: Decoder) -> Step:
    """`add.f32.f16` and its like: the last operand and the result are f32, and the others are 16-bit."""
    decoder.need("f32")
    types = [*[decoder.need("f16", "bf16")] * (len(decoder.operands) - 2), "f32"]
    mode, clamp = decoder.take(*MODES) or "rn", saturate if decoder.flag("sat") else np.asarray
    function = _NARROW[decoder.name]

    def mixed(*bits: Array) -> Array:
        values = (to_values(each, FORMATS[name]) for each, name in zip(bits, types, strict=True))
        return to_bits(clamp(function(mode, *values)), F32, mode)

    return decoder.compute(mixed, "f32", types)


@instruction(*_NARROW, "mad")
def _arithmetic(decoder: Decoder) -> Step | None:
    if decoder.name in ("add", "sub", "fma") and "f32" in decoder.modifiers and {"f16", "bf16"} & {*decoder.modifiers}:
        return _mixed_precision(decoder)
    name = decoder.take(*FLOATS)
    if not name:
        return None
    operation = "fma" if decoder.name == "mad" else decoder.name
    approximate = decoder.take("approx", "full") if operation in ("div", "rcp", "sqrt") else ""
    mode = decoder.take(*MODES) or "rn"
    if name == "f64" and approximate:
        return _on_bits(decoder, name, _upper_word(_EXACT[operation]))
    if name == "f64":
        return _on_values(decoder, name, mode, lambda *values: _double(operation, mode, *values))
    if operation == "div" and approximate == "approx":
        return _on_values(
            decoder, name, mode, lambda a, b: np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b)
        )
    if operation == "div" and not approximate and "ftz" in decoder.modifiers:
        return _on_values(decoder, name, mode, lambda a, b: _flushed_if_tiny(a / b, mode))
    if format_of(name) is F32 and mode == "rn" and operation in _NATIVE and "sat" not in decoder.modifiers:
        return _on_bits(decoder, name, _native_single(_NATIVE[operation]))
    return _on_values(decoder, name, mode, lambda *values: _NARROW[operation](mode, *values))


@instruction(*_APPROXIMATE)
def _approximation(decoder: Decoder) -> Step:
    decoder.need("approx")
    name, function = decoder.need(*FLOATS), _APPROXIMATE[decoder.name]
    if name == "f64" and "ftz" in decoder.modifiers:
        return _on_bits(decoder, name, _upper_word(function))
    return _on_values(decoder, name, "rn", function)


@instruction("neg", "abs", "copysign")
def _sign(decoder: Decoder) -> Step | None:
    name = decoder.take(*FLOATS)
    if not name:
        return None
    form = format_of(name)
    sign, rest = form.sign, form.sign - 1
    if decoder.name == "copysign":
        return _on_bits(decoder, name, lambda a, b: a & sign | b & rest)
    flip = sign if decoder.name == "neg" else 0
    keep = rest | flip
    nan = rest if form is not F64 else None
    return _on_bits(decoder, name, lambda a: np.where(a & rest > form.infinity, nan or a, a & keep ^ flip))


def extreme(a: Array, b: Array, largest: bool, keeps_nan: bool = False) -> Array:
    """The larger or smaller value, where -0 is below +0."""
    a_wins = ((a > b) if largest else (a < b)) | (a == b) & (np.signbit(a) != largest)
    return np.where(a_wins | np.isnan(a if keeps_nan else b), a, b)


@instruction("min", "max")
def _min_max(decoder: Decoder) -> Step | None:
    name = decoder.take(*FLOATS)
    if not name:
        return None
    keeps_nan, xor_signs, absolute = decoder.flag("NaN"), decoder.flag("xorsign"), decoder.flag("abs")

    def function(*operands: Array) -> Array:
        result, *others = (np.abs(operand) for operand in operands) if absolute else operands
        for other in others:
            result = extreme(result, other, decoder.name == "max", keeps_nan)
        return np.where(np.signbit(operands[0]) != np.signbit(operands[1]), -result, result) if xor_signs else result

    return _on_values(decoder, name, "rn", function)


@instruction("testp")
def _test(decoder: Decoder) -> Step:
    test, name = _CLASSES[decoder.need(*_CLASSES)], decoder.need("f32", "f64")
    form = FORMATS[name]
    return decoder.compute(lambda bits: test(to_values(bits, form), 2.0**form.min_exponent), "pred", [name])
