"""Reads layouts as C++ CuTe, CuTeDSL and this package print them.

layout  = part ("o" part)*              part    = swizzle | pointer | tuple [":" tuple] | "[" layout "]" | call
tuple   = "(" tuple, ... ")" | leaf     leaf    = factor ("*" factor)* ("@" axis)*
swizzle = ("Sw" | "S") "<" b,m,s ">"    factor  = number | "?" ["{div=n}"] | name
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .basis import ScaledBasis
from .errors import LayoutError
from .int_tuple import MAX_DEPTH
from .integers import as_integer, multiply, symbolic
from .layout import Layout, Operations
from .swizzle import AnyLayout, ComposedLayout, Swizzle

MAX_TEXT = 1 << 16
_MOST_FACTORS, _MOST_UNKNOWNS = 4096, 128

_SPACE = re.compile(r"\s*")
_NUMBER = r"_?(-?[0-9]{1,200})(?![0-9A-Za-z_.])"
_UNKNOWN = r"\?(?:\s*+\{\s*+(?:i(?:32|64))?[\s,]*+(?:div\s*+=\s*+([1-9][0-9]{0,18}))?\s*+\})?"
_POINTER = r"smem_ptr\s*\[\s*([0-9]{1,4})b\s*\]\s*\(\s*unset\s*\)"
_WRAPPER = re.compile(r'\s*(?:!cute\.(?:composed_)?layout<\s*"(.*)"\s*>|"(.*)")\s*', re.DOTALL)
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "ComposedLayout": ComposedLayout,
    "Layout": Layout,
    "ScaledBasis": ScaledBasis,
    "Swizzle": Swizzle,
}


class _Pointer(NamedTuple):
    """C++ prints this after a swizzle that acts on the byte addresses of `bits`-bit elements."""

    bits: int


class _Parser:
    def __init__(self, text: str, symbols: Mapping[str, Any]) -> None:
        self.text, self.symbols = text, symbols
        self.position = self.depth = self.factors = self.unknowns = 0

    def take(self, pattern: str) -> re.Match[str] | None:
        self.position = _SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]
        if match := re.compile(pattern).match(self.text, self.position):
            self.position = match.end()
        return match

    def expect(self, pattern: str, description: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        found = repr(self.text[self.position : self.position + 12]) if self.position < len(self.text) else "the end"
        raise LayoutError(f"expected {description} at character {self.position + 1}, but found {found}")

    def descend(self, levels: int) -> None:
        self.depth += levels
        if self.depth > MAX_DEPTH + 4:  # calls such as Layout(...) take a few more; Layout itself checks the tuples
            raise LayoutError(f"tuples may be nested at most {MAX_DEPTH} deep")

    def items(self, item: Callable[[], Any], closer: str) -> tuple[Any, ...]:
        self.descend(1)
        found = []
        while not self.take(re.escape(closer)):
            found.append(item())
            if not self.take(","):
                self.expect(re.escape(closer), f"',' or '{closer}'")
                break
        self.descend(-1)
        return tuple(found)

    def number(self) -> int:
        return int(self.expect(_NUMBER, "an integer")[1])

    def factor(self) -> Any:
        value = self._factor()
        self.factors, self.unknowns = self.factors + 1, self.unknowns + (type(value) is not int)
        if self.factors > _MOST_FACTORS or self.unknowns > _MOST_UNKNOWNS:
            raise LayoutError(f"the limit is {_MOST_FACTORS} integers, and {_MOST_UNKNOWNS} that are not static")
        return value

    def _factor(self) -> Any:
        if unknown := self.take(_UNKNOWN):
            return int(unknown[1] or 1) * symbolic().unknown()
        for name, symbol in self.symbols.items():
            if self.take(rf"{re.escape(name)}\b"):
                return as_integer(symbol, f"the symbol {name}")
        return self.number()

    def value(self) -> Any:
        if self.take(r"\("):
            return self.items(self.value, ")")
        if call := self.take(rf"({'|'.join(_CONSTRUCTORS)})\s*\("):
            arguments = self.items(self.value, ")")
            try:
                return _CONSTRUCTORS[call[1]](*arguments)
            except TypeError:
                raise LayoutError(f"{call[1]} does not take {len(arguments)} arguments") from None
        leaf, axes = self.factor(), 0
        while self.take(r"\*"):
            leaf = multiply(leaf, self.factor())
        while self.take("@"):
            self.descend(1)
            leaf, axes = ScaledBasis(leaf, self.number()), axes + 1
        self.descend(-axes)
        return leaf

    def part(self) -> Any:
        if self.take(r"(?:Swizzle|Sw|S)\s*<"):
            numbers = self.items(self.number, ">")
            if len(numbers) != 3:
                raise LayoutError(f"a swizzle has 3 numbers, not {len(numbers)}")
            return Swizzle(*numbers)
        if pointer := self.take(_POINTER):
            return _Pointer(int(pointer[1]))
        if self.take(r"\["):
            self.descend(1)
            inner = self.layout()
            self.expect(r"\]", "']'")
            self.descend(-1)
            return inner
        value = self.value()
        return Layout(value, self.value()) if self.take(":") else value

    def layout(self) -> Any:
        parts = [self.part()]
        while self.take("[o∘]"):
            self.descend(1)
            parts.append(self.part())
        self.descend(1 - len(parts))
        result = parts.pop()
        if isinstance(result, Swizzle | _Pointer):
            raise LayoutError("a swizzle must be followed by a layout")
        result = result if isinstance(result, AnyLayout) else Layout(result)
        while parts:
            offset = 0 if isinstance(parts[-1], Swizzle | Operations) or len(parts) == 1 else parts.pop()
            inner = parts.pop()
            if isinstance(offset, _Pointer):
                inner, offset = _on_elements(inner, offset.bits), 0
            result = ComposedLayout(inner, offset, result)
        return result


def _on_elements(swizzle: Any, bits: int) -> Swizzle:
    if not isinstance(swizzle, Swizzle):
        raise LayoutError("smem_ptr must follow a swizzle")
    return swizzle.on_elements(bits)


def parse(text: str, symbols: Mapping[str, Any]) -> AnyLayout:
    if not isinstance(text, str):
        raise LayoutError(f"Layout.parse takes text, not {type(text).__name__}")
    if len(text) > MAX_TEXT:
        raise LayoutError(f"Layout.parse reads at most {MAX_TEXT} characters, not {len(text)}")
    wrapped = _WRAPPER.fullmatch(text)
    parser = _Parser(wrapped[1] or wrapped[2] or "" if wrapped else text, symbols)
    try:
        layout: AnyLayout = parser.layout()
        parser.take(",")
        parser.expect(r"\Z", "the end")
    except LayoutError as error:
        raise error.within(f"cannot read {text[:80]!r}{'...' * (len(text) > 80)} as a layout") from None
    return layout
