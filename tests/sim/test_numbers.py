"""Rounding, against ml_dtypes and exact fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from sim.harness import Kernel
from sim.scalar_cases import FAMILIES, FLOAT_DTYPES, MODES, bits_of, scalar_kernel

from cute_sim.decoding import dtype_of

NARROW = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def convert(values, body):
    """`body` turns %r0 and %r1, a value and its negation, into %r2."""
    values = np.resize(values.astype(np.float32), 1024)
    body = f"ld.global.b32 %r0, [%o0]; xor.b32 %r1, %r0, 0x80000000; {body} st.global.b32 [%o1], %r2;"
    return values, Kernel(body, [values, np.zeros(1024, np.uint32)], 1024, target="sm_120a").simulate()[1]


@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats_round_to_even_and_saturate(name):
    dtype, info = NARROW[name], ml_dtypes.finfo(NARROW[name])
    exact = np.arange(2 ** (info.bits - 1), dtype=np.uint8).view(dtype).astype(np.float32)
    exact = exact[np.isfinite(exact)]
    ties = (exact[1:] + exact[:-1]) / 2
    pair = "%c0" if name == "e2m1" else "%h0"
    values, results = convert(
        np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e30, np.inf]]),
        f"cvt.rn.satfinite.{name}x2.f32 {pair}, %r0, %r1; cvt.rn.f16x2.{name}x2 %r2, {pair};",
    )
    expected = np.minimum(values, float(info.max)).astype(dtype).astype(np.float16)
    assert results.tobytes() == np.stack([-expected, expected], axis=1).tobytes()


@pytest.mark.parametrize(
    ("mode", "expected"), [("rz", [1, 1, 2**-127, 2.0**127, np.nan]), ("rp", [1, 2, 2**-127, 2.0**127, np.nan])]
)
def test_scale_factors_are_powers_of_two(mode, expected):
    body = f"cvt.{mode}.satfinite.ue8m0x2.f32 %h0, %r0, %r0; cvt.rn.bf16x2.ue8m0x2 %r2, %h0;"
    _, results = convert(np.array([1, 1.5, 0, 3e38, np.nan]), body)
    np.testing.assert_array_equal(results.view(ml_dtypes.bfloat16)[:10:2].astype(np.float64), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["f32", "f64"])
def test_fma_rounds_once(name, mode):
    dtype = np.dtype(FLOAT_DTYPES[name])
    arrays = scalar_kernel([(f"fma.{mode}.{name}", *[name] * 4)]).simulate()
    (a, b, c, _), results = (array[0].astype(f"u{dtype.itemsize}").view(dtype) for array in arrays)
    checked = np.flatnonzero(np.isfinite([a, b, c]).all(axis=0) & (np.abs(results) < np.finfo(dtype).max))
    assert len(checked) > 500
    for index in checked:
        exact = Fraction(float(a[index])) * Fraction(float(b[index])) + Fraction(float(c[index]))
        result = Fraction(float(results[index]))
        beyond = Fraction(float(np.nextafter(results[index], dtype.type(math.inf if exact > result else -math.inf))))
        assert abs(exact - result) < abs(beyond - result)
        nearest = abs(exact - result) <= abs(exact - beyond)
        assert {"rn": nearest, "rz": abs(result) <= abs(exact), "rm": result <= exact, "rp": result >= exact}[mode]


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def extract(bits, a, start, length):
    field = a >> start & (1 << length) - 1
    return field - (1 << length) if bits < 0 and length and field >> length - 1 else field


# Each takes the width, negated for a signed type, and the operands as Python integers.
INTEGER_MEANINGS = {
    "mul.hi": lambda bits, a, b: a * b >> abs(bits),
    "mad.hi": lambda bits, a, b, c: (a * b >> abs(bits)) + c,
    "mul.wide": lambda bits, a, b: a * b,
    "div": lambda bits, a, b: quotient(a, b) if b else -1,
    "rem": lambda bits, a, b: a - b * quotient(a, b) if b else -1,
    "sad": lambda bits, a, b, c: abs(a - b) + c,
    "shl": lambda bits, a, b: a << min(b, bits),
    "shr": lambda bits, a, b: a >> b,
    "popc": lambda bits, a: a.bit_count(),
    "clz": lambda bits, a: bits - a.bit_length(),
    "bfind": lambda bits, a: max(a, ~a).bit_length() - 1,
    "brev": lambda bits, a: int(f"{a:0{bits}b}"[::-1], 2),
    "bfe": extract,
    "bfi": lambda bits, a, b, start, length: b ^ (b ^ a << start) & (1 << length) - 1 << start,
    "shf.l.wrap": lambda bits, a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp": lambda bits, a, b, c: (b << 32 | a) >> min(c, 32),
}


@pytest.mark.parametrize("operation", INTEGER_MEANINGS)
def test_integer_instructions_against_python(operation):
    forms = [*FAMILIES["integer arithmetic"], *FAMILIES["bits"]]
    forms = [form for form in forms if form[0].rpartition(".")[0] == operation]
    assert forms
    for (opcode, result, *types), operands, results in zip(forms, *scalar_kernel(forms).simulate(), strict=True):
        columns = [row.astype(dtype_of(name)).tolist() for row, name in zip(operands, types, strict=False)]
        bits = bits_of(types[0]) * (-1 if types[0][0] == "s" else 1)
        expected = [
            INTEGER_MEANINGS[operation](bits, *row) % 2 ** bits_of(result) for row in zip(*columns, strict=True)
        ]
        assert results.tolist() == expected, opcode


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_narrowing_rounds_in_the_given_direction(name, mode):
    operands, results = scalar_kernel([(f"cvt.{mode}.{name}.f32", name, "f32")]).simulate()
    values = operands[0, 0].astype(np.uint32).view(np.float32)
    ours = results[0].astype(np.uint16).view(FLOAT_DTYPES[name])
    with np.errstate(all="ignore"):
        expected = values.astype(ours.dtype)
        rounded = expected.astype(np.float32)
        overshot = {"rn": False, "rz": abs(rounded) > abs(values), "rm": rounded > values, "rp": rounded < values}[mode]
        towards = np.array({"rm": -np.inf, "rp": np.inf}.get(mode, 0), ours.dtype)
        expected = np.where(overshot, np.nextafter(expected, towards), expected)
        np.testing.assert_array_equal(ours.astype(np.float32), expected.astype(np.float32))
