"""Splits PTX text into declarations, functions and their nested scopes. It resolves no name."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import SimulationError

NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_NOTE = re.compile(r"// cute_sim: ((?:unset|shared)\.\w+ [\w%, -]*;)\s*")
_MODULE_ITEM = re.compile(
    rf"""\s*+(?:
        \.(?:version|target|address_size)\b[^\n]*
      | \.file\s+(?P<number>\d+)\s+"(?P<path>[^"\n]*)"(?:[ \t]+"(?P<leaf>[^"\n]*)")?[^\n]*
      | \.section\b[^{{]*\{{[^}}]*\}}
      | (?:\.\w+\s+)*?\.(?:entry|func)\s*+(?:\((?P<results>[^)]*)\))?\s*(?P<function>(?>{NAME}))
        \s*+(?:\((?P<parameters>[^)]*)\))?(?P<directives>(?:\.pragma[^;]*;|[^{{;])*+)(?P<opening>[{{;])
      | (?P<declaration>\.[^;]*);
      | \Z)""",
    re.VERBOSE,
)
_BODY_ITEM = re.compile(
    rf"\s*+(?:(?P<brace>[{{}}])|\.loc\s(?P<loc>[^\n]*)|(?P<label>{NAME})\s*:(?!:)|(?P<text>[^;]*);)"
)
_INLINE_ASM = re.compile(r"// begin inline asm\n.*?// end inline asm", re.DOTALL)
_LOCATION = re.compile(r"(?:^|inlined_at)\s*(\d+)\s+(\d+)")


class Line(NamedTuple):
    """A label's name, or the text of a declaration or an instruction."""

    text: str
    number: int
    sources: tuple[tuple[int, int], ...] = ()
    is_label: bool = False


Scope = list["Line | Scope"]


class Function(NamedTuple):
    results: list[Line]
    parameters: list[Line]
    directives: dict[str, tuple[int, ...]]
    body: Scope


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    declarations: list[Line] = field(default_factory=list)
    files: dict[int, str] = field(default_factory=dict)


def unreadable(line: Line, why: str) -> SimulationError:
    return SimulationError("unsupported", f"PTX line {line.number}: {why}\n    {line.text[:160]}")


def _uncommented(found: re.Match[str]) -> str:
    """A string stays, a note to the simulator becomes a statement, and any other comment leaves only its lines."""
    if note := _NOTE.fullmatch(found[0]):
        return note[1]
    return found[0] if found[0][0] == '"' else "\n" * found[0].count("\n")


class _Scanner:
    def __init__(self, ptx: str) -> None:
        self.text = _COMMENT.sub(_uncommented, ptx)
        self.position, self.counted, self.number = 0, 0, 1
        self.sources: tuple[tuple[int, int], ...] = ()

    def line_at(self, position: int) -> int:
        self.number += self.text.count("\n", self.counted, position)
        self.counted = position
        return self.number

    def next(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self.text, self.position)
        if found is None:
            rest = self.text[self.position :].lstrip()
            line = Line(rest.partition("\n")[0], self.line_at(len(self.text) - len(rest)))
            raise unreadable(line, "this is not PTX that the simulator can read")
        self.position = found.end()
        return found

    def scope(self) -> Scope:
        items: Scope = []
        while (found := self.next(_BODY_ITEM))["brace"] != "}":
            if found["brace"]:
                items.append(self.scope())
            elif found["loc"]:
                sources = tuple((int(file), int(line)) for file, line in _LOCATION.findall(found["loc"]) if line != "0")
                self.sources = sources or self.sources
            elif found["label"]:
                items.append(Line(found["label"], self.number, is_label=True))
            elif found["text"]:
                items.append(Line(" ".join(found["text"].split()), self.line_at(found.start("text")), self.sources))
        return items

    def function(self, header: re.Match[str]) -> Function:
        number = self.line_at(header.start("function"))
        results, parameters = (
            [Line(" ".join(text.split()), number) for text in (header[part] or "").split(",") if text.strip()]
            for part in ("results", "parameters")
        )
        directives = {
            name: tuple(map(int, re.findall(r"\d+", numbers)))
            for name, numbers in re.findall(r"\.(\w+)([\d\s,]*)", header["directives"])
        }
        self.sources = ()
        return Function(results, parameters, directives, self.scope())


def scan(ptx: str) -> Module:
    # LLVM numbers the lines of inline assembly as if each were a further line of the source.
    ptx = _INLINE_ASM.sub(lambda block: re.sub(r"\.loc\s[^\n]*", "", block[0]), ptx)
    scanner, module = _Scanner(ptx), Module()
    while scanner.position < len(scanner.text):
        found = scanner.next(_MODULE_ITEM)
        if found["number"]:
            path = f"{found['path']}/{found['leaf']}" if found["leaf"] else found["path"]
            module.files[int(found["number"])] = _unescape(path)
        elif found["opening"] == "{":
            module.functions[found["function"]] = scanner.function(found)
        elif found["declaration"]:
            number = scanner.line_at(found.start("declaration"))
            module.declarations.append(Line(" ".join(found["declaration"].split()), number))
    return module


def _unescape(path: str) -> str:
    """LLVM writes the bytes of a path that are not ASCII as octal escapes."""
    data = path.encode().decode("unicode_escape", "replace").encode("latin-1", "replace")
    return data.decode(errors="surrogateescape")
