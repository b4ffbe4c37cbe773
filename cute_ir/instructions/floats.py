"""Instructions that LLVM's own operations do not pin down: on floats, and on the bits that conversions move."""

from __future__ import annotations

from ..targets import EVERYWHERE, SINCE_SM75, SINCE_SM80, SINCE_SM90, TARGETS, Availability
from ..types.dtypes import DType, Float32, Int32, Uint16, Uint32, integer_type
from .declaration import Effects, Instruction, ptx_type

_NARROWEST_FLOATS = Availability(only=tuple(name for name, t in TARGETS.items() if t.suffix and t.number >= 100))
_NEWER = {"tanh.approx": SINCE_SM75, "max.NaN": SINCE_SM80, "min.NaN": SINCE_SM80}
_PACKED_TARGETS = {"f16x2": EVERYWHERE, "bf16x2": SINCE_SM90, "f32x2": Availability(100)}


def _registers(count: int) -> str:
    return ", ".join(f"${index}" for index in range(count))


def elementary(opcode: str, dtype: DType, operands: int) -> Instruction:
    """An instruction such as `fma.rn` or `ex2.approx` whose operands and result have one type."""
    types = f".{ptx_type(dtype)}" * (2 if opcode.startswith("cvt") else 1)
    ptx = f"{opcode}{types} {_registers(operands + 1)};"
    return Instruction(opcode, ptx, (dtype,), (dtype,) * operands, _NEWER.get(opcode, EVERYWHERE), Effects.PURE)


def packed(opcode: str, half: DType, operands: int) -> Instruction:
    """`add.rn`, `sub.rn`, `mul.rn` or `fma.rn` on the two floats in each register."""
    form, register = f"{half.short_name}x2", integer_type(2 * half.bits, False)
    ptx = f"{opcode}.{form} {_registers(operands + 1)};"
    targets = SINCE_SM80 if (opcode, form) == ("fma.rn", "bf16x2") else _PACKED_TARGETS[form]
    return Instruction(
        f"{opcode}.{form}", ptx, (register,), (register,) * operands, targets, Effects.PURE, pairwise=True
    )


def count_bits(opcode: str, bits: int) -> Instruction:
    return Instruction(
        opcode, f"{opcode}.b{bits} $0, $1;", (Int32,), (integer_type(bits, False),), effects=Effects.PURE
    )


PERMUTE_BYTES = Instruction("prmt", "prmt.b32 $0, $1, $2, $3;", (Uint32,), (Uint32,) * 3, effects=Effects.PURE)

LOOKUP_INPUTS = 0xF0, 0xCC, 0xAA
"""A bitwise function of these is its own truth table."""


def lookup(table: int) -> Instruction:
    return Instruction(
        "lop3", f"lop3.b32 $0, $1, $2, $3, {table:#04x};", (Uint32,), (Uint32,) * 3, effects=Effects.PURE
    )


def _pair_form(dtype: DType) -> tuple[str, Availability]:
    name = dtype.short_name.removesuffix("_unpacked")
    return f"{name}x2", Availability(89) if name in ("e4m3", "e5m2") else _NARROWEST_FLOATS


def narrow_pair(dtype: DType) -> Instruction:
    """Two f32, the upper one first, as two narrow floats in the low bits of the result."""
    form, targets = _pair_form(dtype)
    opcode = f"cvt.{'rp' if form == 'ue8m0x2' else 'rn'}.satfinite.{form}.f32"
    in_byte = f"{{ .reg .b8 pair; {opcode} pair, $1, $2; cvt.u16.u8 $0, pair; }}"
    ptx = in_byte if form == "e2m1x2" else f"{opcode} $0, $1, $2;"
    return Instruction(f"cvt.{form}", ptx, (Uint16,), (Float32, Float32), targets, Effects.PURE, pairwise=True)


def widen_pair(dtype: DType) -> Instruction:
    """Two narrow floats as two f16, or for E8M0 as two bf16."""
    form, targets = _pair_form(dtype)
    opcode = f"cvt.rn.{'bf16x2' if form == 'ue8m0x2' else 'f16x2'}.{form}"
    in_byte = f"{{ .reg .b8 pair; cvt.u8.u16 pair, $1; {opcode} $0, pair; }}"
    ptx = in_byte if form == "e2m1x2" else f"{opcode} $0, $1;"
    return Instruction(f"cvt.{form}", ptx, (Uint32,), (Uint16,), targets, Effects.PURE, pairwise=True)


WIDEN_FP4_WORD = Instruction(  # the hardware picks each byte out of the word for free
    "cvt.e2m1x2",
    "{ .reg .b8 p0, p1, p2, p3; mov.b32 {p0, p1, p2, p3}, $4; "
    + "".join(f"cvt.rn.f16x2.e2m1x2 ${at}, p{at}; " for at in range(4))
    + "}",
    (Uint32,) * 4,
    (Uint32,),
    _NARROWEST_FLOATS,
    Effects.PURE,
    pairwise=True,
)


def truncate(source: DType, result: DType) -> Instruction:
    ptx = f"cvt.rzi.{ptx_type(result)}.{ptx_type(source)} $0, $1;"
    return Instruction("cvt.rzi", ptx, (result,), (source,), effects=Effects.PURE)
