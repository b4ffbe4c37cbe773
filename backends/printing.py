"""What both backends' printers share: naming values, and flattening structured control flow into basic blocks."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

from cute_ir.errors import KernelError
from cute_ir.ir.core import Block, Label, Module, Op, Value, walk
from cute_ir.ir.memory import Space, Variable, shared_offsets
from cute_ir.types.dtypes import Scalar

ADDRESS_SPACES = {Space.REGISTER: 0, Space.GLOBAL: 1, Space.SHARED: 3}
SHARED_ALIGNMENT = 1024

# LLVM and MLIR's `llvm` dialect spell these alike. By op: for floats, signed and unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "shr": ("", "ashr", "lshr"),
    **{name: ("", name, name) for name in ("udiv", "urem", "and", "or", "xor", "shl")},
}


def binary_opcode(op: Op) -> str:
    result = op.results[0]
    return _BINARY[op.name][0 if result.is_float else 1 if result.is_signed else 2]


def comparison(op: Op) -> tuple[str, str]:
    """The opcode and the predicate."""
    operand, predicate = op.operands[0], op.attrs["predicate"]
    if operand.is_float:
        return "fcmp", "une" if predicate == "ne" else f"o{predicate}"
    return "icmp", predicate if predicate in ("eq", "ne") else ("s" if operand.is_signed else "u") + predicate


def conversion_opcode(source: Scalar, result: Scalar) -> str | None:
    """None where only the sign's meaning changes."""
    if source.is_narrow or result.is_narrow:  # only 4-bit types are converted by this op, to and from a code in a byte
        return "zext" if source.is_narrow else "trunc"
    if source.is_float:
        return "fpext" if result.bits > source.bits else "fptrunc"
    if result.is_float:
        return "sitofp" if source.is_signed else "uitofp"
    if result.bits == source.bits:
        return None
    return "trunc" if result.bits < source.bits else "sext" if source.is_signed else "zext"


def float_bits(value: Scalar) -> int:
    return int(value.numpy.type(value.constant).view(f"u{value.numpy.itemsize}"))


def string_literal(text: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in text.encode())
    return '"' + "".join(plain) + '"'


class Printer(abc.ABC):
    """A subclass has a method `op_<name>` for each op, and `op_binary` for the arithmetic ones."""

    backend_name: ClassVar[str]

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.source = module.source
        self.shared_offsets = shared_offsets(module)
        self._numbers = itertools.count()
        self._labels: dict[Label, str] = {}
        variables = dict.fromkeys(op.attrs["variable"] for op in walk(module.body) if op.name in ("get", "set"))
        self.variables: dict[Variable, str] = {variable: self.fresh() for variable in variables}

    @abc.abstractmethod
    def start_block(self, label: str) -> None: ...

    @abc.abstractmethod
    def jump(self, label: str) -> None: ...

    @abc.abstractmethod
    def branch(self, condition: Value, if_true: str, if_false: str) -> None: ...

    @abc.abstractmethod
    def line(self, text: str) -> None: ...

    @abc.abstractmethod
    def name(self, value: Any) -> str: ...

    @abc.abstractmethod
    def cast_operand(self, opcode: str | None, op: Op) -> str: ...

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def assign(self, text: str) -> str:
        name = self.fresh()
        self.line(f"{name} = {text}")
        return name

    def print_block(self, block: Block) -> None:
        """An op's method returns the name of its result, or a list of them."""
        for op in block:
            self.source = op.source or self.module.source
            method: Callable[[Op], Any] | None = getattr(
                self, "op_binary" if op.name in _BINARY else f"op_{op.name}", None
            )
            if method is None:
                raise KernelError(f"the {self.backend_name} backend cannot compile `{op.name}`", op.source)
            names = method(op)
            for result, name in zip(op.results, [names] if isinstance(names, str) else names or (), strict=False):
                self.names[result.id] = name

    def _new_label(self) -> str:
        return f"b{next(self._numbers)}"

    def _label(self, op: Op) -> str:
        return self._labels.setdefault(op.attrs["label"], self._new_label())

    def op_alias(self, op: Op) -> str:
        return self.name(op.operands[0])

    def op_convert(self, op: Op) -> str:
        return self.cast_operand(conversion_opcode(op.operands[0], op.results[0]), op)

    def op_bitcast(self, op: Op) -> str:
        return self.cast_operand("bitcast", op)

    def op_address(self, op: Op) -> str:
        return self.cast_operand("ptrtoint", op)

    def op_if(self, op: Op) -> None:
        arms, after = (self._new_label(), self._new_label()), self._new_label()
        self.branch(op.operands[0], *arms)
        for label, region in zip(arms, op.regions, strict=True):
            self.start_block(label)
            self.print_block(region)
            self.jump(after)
        self.start_block(after)

    def op_loop(self, op: Op) -> None:
        header = self._new_label()
        self.jump(header)
        self.start_block(header)
        self.print_block(op.regions[0])
        self.jump_back(header, op)
        self.start_block(self._new_label())

    def jump_back(self, header: str, loop: Op) -> None:
        self.jump(header)

    def op_goto(self, op: Op) -> None:
        self.jump(self._label(op))
        self.start_block(self._new_label())

    def op_label(self, op: Op) -> None:
        self.jump(self._label(op))
        self.start_block(self._label(op))
