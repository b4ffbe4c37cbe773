"""Integer arithmetic, logic and bit manipulation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..decoding import INTEGERS, Decoder, dtype_of, instruction
from ..formats import unpack
from ..machine import Machine, Step, Unit
from ..program import Array, type_bits
from ..threads import Group

Function = Callable[..., Any]


def _unsigned(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _divide(a: Array, b: Array) -> Array:
    """Towards zero. Hardware gives all ones for a division by zero."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        wide = f"{a.dtype.kind}8"
        product: Array = a.astype(wide) * b.astype(wide) >> 8 * a.itemsize
        return product.astype(a.dtype)
    x, y, low = _unsigned(a), _unsigned(b), 0xFFFFFFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    high: Array = (x >> 32) * (y >> 32) + (middle >> 32) + ((x & low) * (y >> 32) + (middle & low) >> 32)
    return np.asarray(high - y * (a < 0) - x * (b < 0)).view(a.dtype)


def _bit_length(values: Array) -> Array:
    smeared = _unsigned(values)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return np.asarray(np.bitwise_count(smeared), np.int64)


def _reverse(values: Array) -> Array:
    return np.packbits(np.unpackbits(values.byteswap().view(np.uint8)), bitorder="little").view(values.dtype)


def _low_bits(count: Array) -> Any:
    return (np.uint64(1) << count.astype(np.uint64)) - np.uint64(1)


def _extract(a: Array, position: Array, length: Array) -> Array:
    position, length = (position & 0xFF).astype(np.int64), (length & 0xFF).astype(np.int64)
    wide = a.astype(f"{a.dtype.kind}8")
    shifted, mask = _unsigned(wide >> position.astype(wide.dtype)), _low_bits(length)
    if a.dtype.kind == "u":
        return np.asarray(shifted & mask)
    negative = (wide >> np.maximum(position + length - 1, 0) & 1 == 1) & (length > 0)
    return np.asarray(np.where(negative, shifted | ~mask, shifted & mask))


def _insert(field: Array, base: Array, position: Array, length: Array) -> Array:
    shift = (position & 0xFF).astype(np.uint64)
    mask = _low_bits(length & 0xFF) << shift
    return np.asarray(base & ~mask | field.astype(np.uint64) << shift & mask)


def _join(low: Array, high: Array) -> Any:
    return high.astype(np.uint64) << 32 | low


def _permute(a: Array, b: Array, selector: Array) -> Array:
    both, result = _join(a, b), np.zeros(len(a), np.uint64)
    for position in range(4):
        choice = selector >> 4 * position
        byte = both >> 8 * (choice & 7) & 0xFF
        result |= np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    return result


_UNARY: dict[str, Function] = {
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "cnot": lambda a: a == 0,
    "brev": _reverse,
}
_BINARY: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "div": _divide,
    "rem": lambda a, b: np.where(b == 0, ~np.zeros_like(a), np.fmod(a, b)),
}
_PRODUCTS: dict[str, Function] = {"lo": np.multiply, "hi": _high_product}
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


class Carry(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.flags = np.zeros(machine.threads.count, np.bool_)


@instruction("add", "sub", "mad", "addc", "subc", "madc")
def _with_carry(decoder: Decoder) -> Step | None:
    sets, uses = decoder.flag("cc"), decoder.name.endswith("c")
    if not (sets or uses):
        return None
    name, flags = decoder.need(*INTEGERS), decoder.machine.unit(Carry).flags
    multiply = _PRODUCTS.get(decoder.take("lo", "hi"))
    target = decoder.target(decoder.operands[0], "u64")
    sources = [decoder.source(operand, name) for operand in decoder.operands[1:]]

    def step(group: Group) -> None:
        *factors, last = (source[group.at] for source in sources)
        a, b = _unsigned(multiply(*factors) if multiply else factors[0]), _unsigned(last)
        carry = flags[group.at] & uses
        if decoder.name.startswith("sub"):
            result, out = a - b - carry, (a < b) | (a == b) & carry
        else:
            result, out = a + b + carry, (a + b < a) | (a + b + carry < a + b)
        target[group.at] = result
        if sets:
            flags[group.at] = out

    return step


@instruction(*_UNARY, *_BINARY)
def _elementary(decoder: Decoder) -> Step | None:
    name = decoder.take(*INTEGERS, "pred", "s16x2", "u16x2")
    if not name:
        return None
    if decoder.name in _UNARY:
        return decoder.compute(_UNARY[decoder.name], name, [name])
    plain = _BINARY[decoder.name]
    if name == "s32" and decoder.flag("sat"):
        return decoder.compute(
            lambda a, b: np.clip(plain(a.astype(np.int64), b), -(2**31), 2**31 - 1), name, [name] * 2
        )
    function: Function = (lambda a, b: np.maximum(plain(a, b), 0)) if decoder.flag("relu") else plain
    if name.endswith("x2"):
        half = dtype_of(name[:3])
        return decoder.compute(
            lambda a, b: function(a.copy().view(half), b.copy().view(half)).view(np.uint32), "b32", ["b32"] * 2
        )
    return decoder.compute(function, name, [name, name])


@instruction("mul", "mad")
def _multiply(decoder: Decoder) -> Step | None:
    name = result = decoder.take(*INTEGERS)
    if not name:
        return None
    part = decoder.need("lo", "hi", "wide")
    if part == "wide":
        result = f"{name[0]}{2 * type_bits(name)}"
    dtype = dtype_of(result)
    product: Function = _high_product if part == "hi" else lambda a, b: np.multiply(a, b, dtype=dtype)
    if decoder.name == "mul":
        return decoder.compute(product, result, [name, name])
    return decoder.compute(lambda a, b, c: product(a, b) + c, result, [name, name, result])


@instruction("mul24", "mad24")
def _multiply_24(decoder: Decoder) -> Step:
    name, shift = decoder.need("u32", "s32"), 16 * (decoder.need("lo", "hi") == "hi")

    def function(a: Array, b: Array, c: Any = 0) -> Any:
        return ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift) + c

    return decoder.compute(function, name, [name] * (len(decoder.operands) - 1))


@instruction("sad")
def _absolute_difference(decoder: Decoder) -> Step:
    name = decoder.need(*INTEGERS)
    return decoder.compute(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, name, [name] * 3)


@instruction("dp4a", "dp2a")
def _dot_product(decoder: Decoder) -> Step:
    lanes = slice(None) if decoder.name == "dp4a" else {"lo": slice(2), "hi": slice(2, 4)}[decoder.need("lo", "hi")]
    a_type = dtype_of(decoder.need("u32", "s32")[0] + ("8" if decoder.name == "dp4a" else "16"))
    b_type = dtype_of(decoder.need("u32", "s32")[0] + "8")

    def function(a: Array, b: Array, c: Array) -> Any:
        left = unpack(a[:, None], 8 * a_type.itemsize).view(a_type).astype(np.int64)
        return (left * unpack(b[:, None], 8).view(b_type)[:, lanes]).sum(axis=1) + c

    return decoder.compute(function, "b32", ["b32"] * 3)


@instruction("shl", "shr")
def _shift(decoder: Decoder) -> Step:
    """NumPy, like PTX, shifts everything out when the amount is the width or more."""
    name, shift = decoder.need(*INTEGERS), np.left_shift if decoder.name == "shl" else np.right_shift
    dtype, amount = dtype_of(name), decoder.operands[2]
    if isinstance(amount, int) and 0 <= amount <= 64:
        return decoder.compute(shift, name, [name, name])
    return decoder.compute(lambda a, b: shift(a, np.minimum(b, 64).astype(dtype)), name, [name, "u32"])


@instruction("shf")
def _funnel_shift(decoder: Decoder) -> Step:
    left, clamp = decoder.need("l", "r") == "l", decoder.need("clamp", "wrap") == "clamp"

    def function(low: Array, high: Array, amount: Array) -> Any:
        amount = np.minimum(amount, 32) if clamp else amount & 31
        return _join(low, high) << amount >> 32 if left else _join(low, high) >> amount

    return decoder.compute(function, decoder.need("b32"), ["b32"] * 3)


@instruction("popc", "clz")
def _count_bits(decoder: Decoder) -> Step:
    name = decoder.need("b32", "b64")
    function: Function = np.bitwise_count if decoder.name == "popc" else lambda a: 8 * a.itemsize - _bit_length(a)
    return decoder.compute(function, "u32", [name])


@instruction("bfind")
def _find_bit(decoder: Decoder) -> Step:
    as_shift, name = decoder.flag("shiftamt"), decoder.need(*INTEGERS)

    def function(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length > 0, 8 * a.itemsize - length, -1) if as_shift else length - 1

    return decoder.compute(function, "u32", [name])


@instruction("bfe")
def _bit_field_extract(decoder: Decoder) -> Step:
    name = decoder.need(*INTEGERS)
    return decoder.compute(_extract, name, [name, "u32", "u32"])


@instruction("bfi")
def _bit_field_insert(decoder: Decoder) -> Step:
    name = decoder.need("b32", "b64")
    return decoder.compute(_insert, name, [name, name, "u32", "u32"])


@instruction("bmsk", "szext")
def _by_width(decoder: Decoder) -> Step:
    clamp, name = decoder.need("clamp", "wrap") == "clamp", decoder.need("b32", "u32", "s32")

    def limit(count: Array) -> Array:
        return np.minimum(count, 32) if clamp else count & 31

    if decoder.name == "bmsk":
        return decoder.compute(lambda start, width: _low_bits(limit(width)) << limit(start), name, ["u32", "u32"])
    return decoder.compute(lambda a, width: _extract(a, width * 0, limit(width)), name, [name, "u32"])


@instruction("prmt")
def _permute_bytes(decoder: Decoder) -> Step:
    name, mode = decoder.need("b32"), decoder.take(*_PERMUTE_MODES)
    if not mode:
        return decoder.compute(_permute, name, [name] * 3)
    selectors = np.array(_PERMUTE_MODES[mode], np.uint32)
    return decoder.compute(lambda a, b, c: _permute(a, b, selectors[c & 3]), name, [name] * 3)


@instruction("lop3")
def _lookup(decoder: Decoder) -> Step:
    table, decoder.operands = decoder.constant(decoder.operands[4]), decoder.operands[:4]

    def function(a: Array, b: Array, c: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return decoder.compute(function, decoder.need("b32"), ["b32"] * 3)
