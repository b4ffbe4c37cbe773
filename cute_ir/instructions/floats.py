"""Floating-point instructions that LLVM's own operations do not pin down."""

from __future__ import annotations

from ..dtypes import DType
from .declaration import Effects, Instruction, ptx_type


def elementary(opcode: str, dtype: DType, operands: int) -> Instruction:
    """An instruction such as `fma.rn` or `ex2.approx` whose operands and result have one type."""
    registers = ", ".join(f"${index}" for index in range(operands + 1))
    ptx = f"{opcode}.{ptx_type(dtype)} {registers};"
    return Instruction(opcode, ptx, (dtype,), (dtype,) * operands, effects=Effects.PURE)


def truncate(source: DType, result: DType) -> Instruction:
    ptx = f"cvt.rzi.{ptx_type(result)}.{ptx_type(source)} $0, $1;"
    return Instruction("cvt.rzi", ptx, (result,), (source,), effects=Effects.PURE)
