"""A parsed kernel: one flat list of statements, with calls inlined and every name resolved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
WARP = 32
WARPGROUP = 128


@dataclass(frozen=True)
class Register:
    """A row of the register file of its width. A predicate has 1 bit."""

    bits: int
    index: int


@dataclass(eq=False)
class Variable:
    """A name in param, shared, local, const or global space. Dynamic shared memory has no `size`."""

    name: str
    space: str
    type: str
    size: int
    align: int
    initial: tuple[Any, ...] = ()
    offset: int = 0


@dataclass(eq=False)
class Label:
    """A place in the code, or with `targets` a jump table."""

    pc: int = -1
    targets: tuple[Label, ...] = ()


@dataclass(frozen=True)
class FloatBits:
    """A literal such as 0f3F800000."""

    bits: int
    value: int


@dataclass(frozen=True)
class Address:
    """`[base + offset]`, or `[base, {coordinates}]`."""

    base: Any
    offset: int = 0
    coordinates: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Negated:
    predicate: Any


@dataclass(frozen=True)
class Pair:
    """The two results of `value|predicate`."""

    first: Any
    second: Any


@dataclass(eq=False)
class Statement:
    """Operands are the classes above, numbers, tuples for vectors, and strings for `_` and special registers."""

    opcode: str
    operands: tuple[Any, ...]
    guard: Register | Negated | None
    line: int
    text: str
    sources: tuple[tuple[int, int], ...]  # file number and line, then those of the calls it was inlined at
    used_bytes: int | None = None  # a mask, on a load that the compiler widened past what the program reads

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


@dataclass(eq=False)
class Program:
    statements: list[Statement] = field(default_factory=list)
    parameters: list[Variable] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    register_counts: Counter[int] = field(default_factory=Counter)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)
    opcodes: set[str] = field(default_factory=set)

    def uses(self, *prefixes: str) -> bool:
        return any(opcode.startswith(prefixes) for opcode in self.opcodes)

    def has_modifier(self, names: tuple[str, ...], modifiers: set[str]) -> bool:
        split = (opcode.split(".") for opcode in self.opcodes)
        return any(parts[0] in names and not modifiers.isdisjoint(parts) for parts in split)


def registers_in(operand: Any) -> Iterator[Register]:
    match operand:
        case Register():
            yield operand
        case Address(base, _, coordinates):
            yield from registers_in((base, *coordinates))
        case Negated(predicate):
            yield from registers_in(predicate)
        case Pair(first, second):
            yield from registers_in((first, second))
        case tuple():
            for item in operand:
                yield from registers_in(item)


def type_bits(name: str) -> int:
    """The width of a PTX type such as s32, f16x2 or pred."""
    if name == "pred":
        return 1
    width, _, count = name.lstrip("bsuft").partition("x")
    return int(width) * int(count or 1)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
