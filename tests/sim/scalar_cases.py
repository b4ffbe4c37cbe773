"""Hopper's scalar instructions, each on every pair of edge values and on random ones."""

import itertools

import ml_dtypes
import numpy as np
from sim.harness import Kernel

THREADS = 1024
FLOAT_DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
MODES = ("rn", "rz", "rm", "rp")
INTEGERS = ("s16", "u16", "s32", "u32", "s64", "u64")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")


def bits_of(name):
    if name in ("pred", "e4m3x2", "e5m2x2"):
        return 32 if name == "pred" else 16
    width, _, count = name.lstrip("bsuft").partition("x")
    return int(width) * int(count or 1)


def _float_values(name, random):
    dtype = FLOAT_DTYPES[name]
    info, unsigned = ml_dtypes.finfo(dtype), f"u{bits_of(name) // 8}"
    magnitudes = [0, 1, 0.5, 2.5, 1 + float(info.eps), 1 / 3, 464, 65520, 2.0**31, np.inf, np.nan]
    magnitudes += [float(each) for each in (info.max, info.smallest_normal, info.smallest_subnormal)]
    edges = np.array([sign * each for each in magnitudes for sign in (1, -1)]).astype(dtype).view(unsigned)
    ordinary = np.ldexp(random.randint(-(2**52), 2**52, THREADS, np.int64), random.randint(-64, -44, THREADS))
    wild = np.frombuffer(random.bytes(THREADS * edges.itemsize), unsigned)
    return edges, np.where(np.arange(THREADS) % 3, ordinary.astype(dtype).view(unsigned), wild)


def operand_values(name, position, random):
    if name in ("f16x2", "bf16x2"):
        return operand_values(name[:-2], position, random) << 16 | operand_values(name[:-2], position + 1, random)
    if name in FLOAT_DTYPES:
        with np.errstate(all="ignore"):
            edges, values = _float_values(name, random)
    else:
        top = 1 << bits_of(name) - 1
        small = [0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 255, -1, -2, -7, -128, 2**24 + 1]
        edges = np.array([each % (2 * top) for each in (*small, top, top - 1, top + 1)], np.uint64)
        values = np.frombuffer(random.bytes(8 * THREADS), np.uint64) >> np.uint64(64 - bits_of(name))
        values = values >> (random.randint(0, bits_of(name), THREADS) * (np.arange(THREADS) % 2)).astype(np.uint64)
    values, pairs = values.astype(np.uint64), np.arange(len(edges) ** 2)
    choice = (pairs // len(edges), pairs % len(edges), random.randint(0, len(edges), len(pairs)))[min(position, 2)]
    values[: len(pairs)] = edges[choice]
    return values


def _forms(arity, *parts, result=None):
    """Every opcode that `parts` spell, with its result type and operand types. The last part is the type."""
    choices = [part.split("|") if isinstance(part, str) else part for part in parts]
    return [
        (".".join(filter(None, words)), result or words[-1], *[words[-1]] * arity)
        for words in itertools.product(*choices)
    ]


def _conversions(modifiers, results, sources):
    return [(form[0], *form[0].split(".")[-2:]) for form in _forms(0, "cvt", *modifiers, results, sources)]


_WHOLE = "rni|rzi|rmi|rpi"
FAMILIES = {
    "integer arithmetic": [
        *_forms(2, "add|sub|mul.lo|mul.hi|min|max|div|rem", INTEGERS),
        *_forms(3, "mad.lo|mad.hi|sad", INTEGERS),
        *_forms(1, "neg|abs", "s16|s32|s64"),
        *_forms(2, "add.sat|sub.sat|max.relu|mul24.lo|mul24.hi", "s32"),
        *_forms(2, "add|min|max", "s16x2|u16x2"),
        *[
            (f"mul.wide.{kind}{bits}", f"{kind}{2 * bits}", *[f"{kind}{bits}"] * 2)
            for kind in "su"
            for bits in (16, 32)
        ],
        *[(f"mad.wide.{kind}32", f"{kind}64", f"{kind}32", f"{kind}32", f"{kind}64") for kind in "su"],
        *_forms(3, "dp4a|dp2a.lo|dp2a.hi", "s32|u32", "s32|u32"),
    ],
    "bits": [
        *_forms(2, "and|or|xor", "b16|b32|b64"),
        *_forms(1, "not|cnot|brev", "b32|b64"),
        *_forms(1, "popc|clz", "b32|b64", result="u32"),
        *_forms(1, "bfind|bfind.shiftamt", INTEGERS[2:], result="u32"),
        *[(f"shl.{name}", name, name, "u32") for name in ("b16", "b32", "b64")],
        *[(f"shr.{name}", name, name, "u32") for name in INTEGERS],
        *[(f"bfe.{name}", name, name, "u8", "u8") for name in INTEGERS[2:]],
        *[(f"bfi.{name}", name, name, name, "u8", "u8") for name in ("b32", "b64")],
        *_forms(3, "shf", "l|r", "clamp|wrap", "b32"),
        *_forms(2, "bmsk", "clamp|wrap", "b32"),
        *_forms(2, "szext", "clamp|wrap", "s32|u32"),
        *[(f"prmt.b32{mode}", *["b32"] * 4) for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16")],
    ],
    "float arithmetic": [
        *_forms(2, "add|sub|mul|div", MODES, "f32|ftz.f32|f64"),
        *_forms(3, "fma", MODES, "f32|ftz.f32|f64"),
        *_forms(1, "rcp|sqrt", MODES, "f32|f64"),
        *_forms(2, "add.rn.sat|min|max|min.NaN|max.ftz|max.xorsign.abs|copysign", "f32"),
        *_forms(2, "min|max|copysign", "f64"),
        *_forms(1, "neg|abs", "f32|ftz.f32|f64"),
        *_forms(1, "testp", "finite|infinite|number|notanumber|normal|subnormal", "f32|f64", result="pred"),
    ],
    "half arithmetic": [
        *_forms(2, "add.rn|sub.rn|mul.rn|min|max|max.NaN", HALVES),
        *_forms(3, "fma.rn|fma.rn.relu", HALVES),
        *_forms(1, "neg|abs", HALVES),
        *_forms(2, "add.rn.ftz|mul.rn.sat", "f16|f16x2"),
    ],
    "comparisons": [
        *_forms(2, "setp", "eq|ne|lt|ge", INTEGERS, result="pred"),
        *_forms(2, "setp", "eq|ne|le|gt|equ|neu|ltu|geu|num|nan", "f16|bf16|f32|ftz.f32|f64", result="pred"),
        *_forms(2, "set.lt.u32|set.geu.f32", "f32|f64", result="b32"),
        *_forms(2, "set.lt.u32|set.gt.f16x2", "f16x2", result="b32"),
        *[(f"slct.b32.{name}", "b32", "b32", "b32", name) for name in ("s32", "f32")],
    ],
    "conversions": [
        *_conversions((), ("s8", "u8", *INTEGERS), "s8|u16|s32|u64"),
        *_conversions(("sat",), "s8|u8|s16|u32", "s32|u64"),
        *_conversions((_WHOLE,), "s32|u32|s64", "f32|f64"),
        *_conversions(("rzi",), "s8|u8|s16|u16|u64", "f16|f32|f64"),
        *_conversions(("rzi",), INTEGERS, "bf16"),
        *_conversions(("rzi",), "s32|u32|s64", "f16"),
        *_conversions((MODES,), "f16|bf16|f32|f64", "s32|s64|u64"),
        *_conversions((MODES,), "f16|bf16", "f32|f64"),
        *_conversions(("rn|rz|rm|rp|rn.ftz",), "f32", "f64"),
        *_conversions((), "f32|f64", "f16|bf16"),
        *_conversions(("|ftz",), "f64", "f32"),
        *_conversions(("rni|rzi|rmi|rpi|sat|rpi.ftz",), "f32", "f32"),
        *_conversions((_WHOLE,), "f64", "f64"),
        *_conversions(("rn|rz", "relu|satfinite"), "f16|bf16", "f32"),
        *_conversions(("rn|rz|rna",), "tf32", "f32"),
        *_conversions(("rn",), "f16x2", "e4m3x2|e5m2x2"),
        *_conversions(("rn.satfinite",), "e4m3x2|e5m2x2", "f16x2"),
        *[(*form, "f32") for form in _conversions(("rn|rz|rn.relu",), "f16x2|bf16x2", "f32")],
        *[(*form, "f32") for form in _conversions(("rn.satfinite|rn.satfinite.relu",), "e4m3x2|e5m2x2", "f32")],
        *_forms(3, "cvt.pack.sat", "u8|s8|s4", "s32.b32"),
    ],
    "approximations": [
        *_forms(1, "ex2|lg2|sin|cos|rcp|sqrt|rsqrt", "approx|approx.ftz", "f32"),
        *_forms(2, "div.approx|div.full", "f32"),
        *_forms(1, "tanh.approx", "f32|f16|bf16"),
        ("ex2.approx.f16", "f16", "f16"),
        ("ex2.approx.ftz.bf16", "bf16", "bf16"),
        *_forms(1, "rcp.approx.ftz|rsqrt.approx.ftz|rsqrt.approx", "f64"),
    ],
}
FAMILIES = {
    family: [(opcode, *(name.rpartition(".")[2] for name in types)) for opcode, *types in forms]
    for family, forms in FAMILIES.items()
}


def _register(name, number):
    return {16: "%h", 64: "%d"}.get(bits_of(name), "%r") + str(number), max(bits_of(name), 32 * (bits_of(name) == 8))


def scalar_kernel(forms):
    """Its arguments are the operands, 4 rows for each form, and the results, a row for each."""
    operands, lines = np.zeros((len(forms), 4, THREADS), np.uint64), []
    for row, (opcode, result, *types) in enumerate(forms):
        random, names = np.random.RandomState(len(types)), []
        for position, name in enumerate(types):
            operands[row, position] = operand_values(name, position, random)
            register, bits = _register(name, position)
            lines.append(f"ld.global.b{bits} {register}, [%d8+{8 * THREADS * (4 * row + position)}];")
            names.append(register)
        register, bits = _register(result, 3)
        lines.append(f"{opcode} {'%p0' if result == 'pred' else register}, {', '.join(names)};")
        lines += [f"selp.b32 {register}, 1, 0, %p0;"] * (result == "pred")
        lines.append(f"st.global.b{bits} [%d9+{8 * THREADS * row}], {register};")
    body = "\n".join(["mad.wide.u32 %d8, %g, 8, %a0; mad.wide.u32 %d9, %g, 8, %a1;", *lines])
    return Kernel(body, [operands, np.zeros((len(forms), THREADS), np.uint64)], block=128, grid=THREADS // 128)
