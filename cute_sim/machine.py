"""Runs a grid. The threads that stand at the earliest statement execute it together, as NumPy arrays."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .arguments import Names
from .errors import SimulationError
from .parser import Program, Statement, parse

Array = np.ndarray[Any, Any]

_TYPES: dict[str, Any] = {
    **{
        f"{kind}{bits}": np.dtype(f"{code}{bits // 8}")
        for kind, code in zip("bus", "uui", strict=True)
        for bits in (8, 16, 32, 64)
    },
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(np.bool_),
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "mov": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "min": np.fmin,
    "max": np.fmax,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_REGION_BITS = 40


class _Machine:
    def __init__(self, program: Program, grid: int, block: int, args: Sequence[Any]) -> None:
        self.program, self.count = program, grid * block
        threads = np.arange(self.count, dtype=np.uint64)
        self.registers = {"%tid.x": threads % block, "%ctaid.x": threads // block, "%nctaid.x": threads * 0 + grid}
        self.arguments = dict(zip(program.parameters, args, strict=True))
        self.regions = [arg for arg in args if isinstance(arg, np.ndarray)]
        self.positions = np.zeros(self.count, np.int64)
        self.active = np.arange(self.count)

    def get(self, operand: str, dtype: Any) -> Array:
        if operand in self.registers:
            bits = self.registers[operand][self.active]
        else:
            bits = np.full(self.active.size, int(re.sub("^0[fd]", "0x", operand), 0) % 2**64, np.uint64)
        return bits != 0 if dtype == np.bool_ else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def put(self, register: str, values: Array) -> None:
        bits = values if values.dtype.kind in "ib" else values.view(f"u{values.itemsize}")
        self.registers.setdefault(register, np.zeros(self.count, np.uint64))[self.active] = bits.astype(np.uint64)

    def access(self, statement: Statement, dtype: Any) -> None:
        storing = statement.opcode[0] == "st"
        address, data = statement.operands if storing else reversed(statement.operands)
        base, _, offset = address.strip("[]").partition("+")
        registers = re.findall(r"[^\s{},]+", data)
        if statement.opcode[1] == "param":
            value = self.arguments[base]
            if isinstance(value, np.ndarray):
                value = next(i + 1 for i, region in enumerate(self.regions) if region is value) << _REGION_BITS
            return self.put(data, np.full(self.active.size, np.array(value).astype(dtype)))
        addresses = self.get(base, _TYPES["s64"]) + int(offset or 0)
        memory = self.regions[(addresses[0] >> _REGION_BITS) - 1].reshape(-1).view(np.uint8)
        starts = addresses % (1 << _REGION_BITS)
        if starts.max() + len(registers) * dtype.itemsize > memory.size:
            raise SimulationError("out-of-bounds", statement.place)
        for index, register in enumerate(registers):
            places = starts[:, None] + index * dtype.itemsize + np.arange(dtype.itemsize)
            if storing:
                memory[places] = self.get(register, dtype)[:, None].view(np.uint8)
            else:
                self.put(register, memory[places].view(dtype)[:, 0])

    def execute(self, statement: Statement) -> None:
        (name, *modifiers), operands = statement.opcode, statement.operands
        dtype = _TYPES.get(statement.opcode[-1])
        if name in ("bra", "ret"):
            self.positions[self.active] = self.program.labels[operands[0]] if operands else len(self.program.statements)
        elif name in ("ld", "st") and modifiers[0] in ("param", "global"):
            self.access(statement, dtype)
        elif name == "setp" and modifiers[0] in _COMPARISONS:
            self.put(operands[0], _COMPARISONS[modifiers[0]](*(self.get(o, dtype) for o in operands[1:])))
        elif name == "selp":
            self.put(
                operands[0],
                np.where(self.get(operands[3], _TYPES["pred"]), *(self.get(o, dtype) for o in operands[1:3])),
            )
        elif name == "cvt" and len(modifiers) == 2:
            self.put(operands[0], self.get(operands[1], dtype).astype(_TYPES[modifiers[0]]))
        elif name in _ARITHMETIC and dtype and set(modifiers[:-1]) <= {"rn", "lo", "wide"}:
            result = np.dtype(f"{dtype.kind}{dtype.itemsize * 2}") if "wide" in modifiers else dtype
            values = [
                self.get(o, result if index == 2 else dtype).astype(result) for index, o in enumerate(operands[1:])
            ]
            self.put(operands[0], _ARITHMETIC[name](*values))
        else:
            raise SimulationError("unsupported", f"{statement.place}: {'.'.join(statement.opcode)}")

    def run(self) -> None:
        while (position := int(self.positions.min())) < len(self.program.statements):
            statement = self.program.statements[position]
            self.active = np.flatnonzero(self.positions == position)
            self.positions[self.active] += 1
            if statement.guard:
                self.active = self.active[
                    self.get(statement.guard.lstrip("!"), _TYPES["pred"]) != (statement.guard[0] == "!")
                ]
            if self.active.size:
                self.execute(statement)


def run(
    ptx: str,
    entry: str,
    *,
    grid: Any,
    block: Any,
    args: Sequence[Any],
    shared_bytes: int = 0,
    check: bool = True,
    seed: int = 0,
    multiprocessors: int = 4,
    names: Names | None = None,
) -> None:
    """Runs one launch. Arrays among `args` are changed in place."""
    with np.errstate(all="ignore"):
        _Machine(parse(ptx, entry), math.prod(np.atleast_1d(grid)), math.prod(np.atleast_1d(block)), args).run()
