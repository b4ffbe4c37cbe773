"""Turns one entry of a PTX module into a `Program`: it resolves names by scope, and inlines calls."""

from __future__ import annotations

import functools
import math
import re
from collections import ChainMap
from typing import Any

from .program import Address, FloatBits, Label, Negated, Pair, Program, Register, Statement, Variable, type_bits
from .syntax import NAME, Function, Line, Module, Scope, scan, unreadable

Symbols = ChainMap[str, Any]

_INSTRUCTION = re.compile(rf"(?:@\s*+(!?\s*{NAME})\s+)?([\w.:]+)\s*(.*)")
_DECLARATION = re.compile(r"((?:\.[\w:]+(?:\s+\d+)?\s*)+)([^=]*)(?:=(.*))?")
_DECLARED_NAME = re.compile(rf"({NAME})\s*(?:<(\d+)>)?((?:\s*\[\d*\])*)")
_TYPE = re.compile(r"\.((?:[bsuf]|bf)\d+(?:x2)?|pred)\b")
_TOKEN = re.compile(rf"{NAME}(?:\.\w+)?|0[xXfFdD][0-9a-fA-F]+U?|\d+\.\d*(?:[eE][-+]?\d+)?|\d\w*|\S")
_CLOSING = {"{": "}", "(": ")"}
_SPACES = ("reg", "param", "shared", "local", "const", "global")


def _number(token: str) -> int | float | FloatBits:
    if token[:2].lower() in ("0f", "0d"):
        return FloatBits(32 if token[1] in "fF" else 64, int(token[2:], 16))
    if "." in token:
        return float(token)
    digits = token.removesuffix("U")
    return int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0)


def _bank_and_number(name: str) -> tuple[str, str]:
    """`%r12` is number 12 of `%r<>`, and `%r012` of `%r0<>`. The number is empty where the name ends in no digit."""
    digits = name[len(name.rstrip("0123456789")) :]
    number = digits.lstrip("0") or digits[-1:]
    return name.removesuffix(number) + "<>", number


class _Operands:
    """Reads a list of operands by recursive descent."""

    def __init__(self, text: str, parser: _Parser, names: Symbols) -> None:
        self.tokens = ["", *reversed(_TOKEN.findall(text))]
        self.parser, self.names = parser, names

    def accept(self, token: str) -> bool:
        found = self.tokens[-1] == token
        if found:
            self.tokens.pop()
        return found

    def until(self, closing: str) -> tuple[Any, ...]:
        items = []
        while not self.accept(closing):
            first = self.sum()
            items.append(Pair(first, self.sum()) if self.accept("|") else first)
            if not self.accept(",") and self.tokens[-1] != closing:
                raise ValueError(f"unexpected `{self.tokens[-1]}`")
        return tuple(items)

    def sum(self) -> Any:
        value = self.term()
        while self.accept("+") or self.tokens[-1] == "-":
            offset = self.term()
            if isinstance(value, Address):
                value = Address(value.base, value.offset + offset)
            else:
                value = value + offset if isinstance(value, int) else Address(value, offset)
        return value

    def term(self) -> Any:
        token = self.tokens.pop()
        if token == "[":
            first, *rest = self.until("]")
            base, offset = (first.base, first.offset) if isinstance(first, Address) else (first, 0)
            return Address(base, offset, rest[0] if rest else ())
        if token in _CLOSING:
            return self.until(_CLOSING[token])
        if token == "!":
            return Negated(self.term())
        if token == "-":
            return -self.term()
        if token == "generic" and self.accept("("):
            return self.until(")")[0]
        return _number(token) if token[0].isdigit() else self.parser.resolve(token, self.names)


class _Bank:
    """The registers of one declaration such as `%r<100>`. Only those in use get a row."""

    def __init__(self, bits: int, count: int) -> None:
        self.bits, self.count = bits, count
        self.members: dict[int, Register | tuple[Any, ...]] = {}


class _Parser:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.program = Program(files=module.files)
        self.globals: Symbols = ChainMap({"WARP_SZ": 32})
        self.calls: list[tuple[str, Label]] = []

    def new_register(self, bits: int) -> Register | tuple[Any, ...]:
        """One of 128 bits is a vector of its two halves."""
        if bits == 128:
            return self.new_register(64), self.new_register(64)
        self.program.register_counts[bits] += 1
        return Register(bits, self.program.register_counts[bits] - 1)

    def resolve(self, name: str, names: Symbols) -> Any:
        bank_name, digits = _bank_and_number(name)
        for scope in names.maps:
            if name in scope:
                found = scope[name]
                if isinstance(found, Variable) and found not in self.program.variables:
                    self.program.variables.append(found)
                return found
            if digits and (bank := scope.get(bank_name)) and (number := int(digits)) < bank.count:
                if number not in bank.members:
                    bank.members[number] = self.new_register(bank.bits)
                return bank.members[number]
        return name

    def operands(self, text: str, line: Line, names: Symbols) -> tuple[Any, ...]:
        try:
            return _Operands(text, self, names).until("")
        except (ValueError, TypeError, IndexError):
            raise unreadable(line, "the simulator cannot read these operands") from None

    def declare(self, line: Line, names: Symbols, param_space: str = "local") -> list[str]:
        """The parameters of a call live in local memory, as they are private to the thread."""
        found = _DECLARATION.fullmatch(line.text)
        element = found and _TYPE.search(found[1])
        space = found and next((word for word in re.findall(r"\.(\w+)", found[1]) if word in _SPACES), None)
        if not (found and element and space) or (space == "reg" and ".v" in found[1]):
            raise unreadable(line, "the simulator does not model this declaration")
        bits, declared = type_bits(element[1]), _DECLARED_NAME.findall(found[2])
        for name, count, extents in declared:
            if space == "reg":
                names[name + "<>" if count else name] = _Bank(bits, int(count)) if count else self.new_register(bits)
                continue
            initial = _flatten(self.operands(found[3] or "", line, names))
            vector, align = re.search(r"\.v(\d)", found[1]), re.search(r"\.align (\d+)", found[1].split(".ptr")[0])
            item = bits // 8 * (int(vector[1]) if vector else 1)
            size = item * math.prod(int(extent or len(initial)) for extent in re.findall(r"\[(\d*)\]", extents))
            home = param_space if space == "param" else space
            names[name] = Variable(name, home, element[1], size, int(align[1]) if align else item, initial)
        return [name for name, _, _ in declared]

    def scope(self, items: Scope, outer: Symbols) -> None:
        names = outer.new_child({item.text: Label() for item in items if isinstance(item, Line) and item.is_label})
        label, used_bytes = Label(), None
        for item in items:
            if isinstance(item, list):
                self.scope(item, names)
            elif item.is_label:
                label = names[item.text]
                label.pc = len(self.program.statements)
            elif item.text.startswith(".branchtargets"):
                label.targets = self.operands(item.text.removeprefix(".branchtargets"), item, names)
            elif not item.text.startswith("."):
                self.instruction(item, names)
                self.program.statements[-1].used_bytes, used_bytes = used_bytes, None
            elif mask := re.match(r'\.pragma\s+"used_bytes_mask\s+(\w+)"', item.text):
                used_bytes = int(mask[1], 0)
            elif not item.text.startswith((".pragma", ".callprototype", ".calltargets")):
                self.declare(item, names)

    def emit(self, opcode: str, operands: tuple[Any, ...], guard: Any, line: Line) -> None:
        self.program.statements.append(Statement(opcode, operands, guard, line.number, line.text, line.sources))
        self.program.opcodes.add(opcode)

    def instruction(self, line: Line, names: Symbols) -> None:
        found = _INSTRUCTION.fullmatch(line.text)
        if found is None:
            raise unreadable(line, "this is not an instruction")
        guard = self.operands(found[1], line, names)[0] if found[1] else None
        if not isinstance(guard.predicate if isinstance(guard, Negated) else guard, Register | None):
            raise unreadable(line, f"the predicate {found[1]} is not declared")
        opcode, operands = found[2], self.operands(found[3], line, names)
        if opcode in ("ret", "ret.uni") and self.calls:
            opcode, operands = "bra", (self.calls[-1][1],)
        elif opcode in ("call", "call.uni"):
            with_results = operands if isinstance(operands[0], tuple) else ((), *operands)
            operands = results, callee, arguments = (*with_results, ())[:3]
            if callee in self.module.functions and all(callee != name for name, _ in self.calls):
                self.inline(callee, (*results, *arguments), guard, line)
                return
        self.emit(opcode, operands, guard, line)

    def inline(self, callee: str, actuals: tuple[Any, ...], guard: Any, line: Line) -> None:
        function, end, names = self.module.functions[callee], Label(), self.globals.new_child()
        if guard is not None:
            self.emit("bra", (end,), guard.predicate if isinstance(guard, Negated) else Negated(guard), line)
        for position, (formal, actual) in enumerate(zip(function.results + function.parameters, actuals, strict=True)):
            [name] = self.declare(formal, names)
            if isinstance(names[name], Register | tuple) and position >= len(function.results):
                bits = getattr(names[name], "bits", 128)
                self.emit("mov.pred" if bits == 1 else f"mov.b{bits}", (names[name], actual), None, line)
            else:
                names[name] = actual
        start = len(self.program.statements)
        self.calls.append((callee, end))
        self.scope(function.body, names)
        self.calls.pop()
        end.pc = len(self.program.statements)
        for statement in self.program.statements[start:]:
            statement.sources += line.sources

    def entry(self, function: Function) -> Program:
        for line in self.module.declarations:
            if not line.text.startswith((".pragma", ".alias")):
                self.declare(line, self.globals)
        names = self.globals.new_child()
        self.program.parameters = [names[self.declare(line, names, "param")[0]] for line in function.parameters]
        self.program.directives = function.directives
        self.scope(function.body, names)
        last = self.program.statements[-1] if self.program.statements else None
        self.emit("ret", (), None, Line("}", last.line + 1, last.sources) if last else Line("}", 0))
        return self.program


def _flatten(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(leaf for item in items for leaf in (_flatten(item) if isinstance(item, tuple) else (item,)))


@functools.lru_cache(maxsize=32)
def parse(ptx: str, entry: str) -> Program:
    module = scan(ptx)
    if entry not in module.functions:
        raise ValueError(f"the PTX has no entry `{entry}`; it has: {', '.join(module.functions) or 'none'}")
    return _Parser(module).entry(module.functions[entry])
