"""PTX text as a list of statements."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .errors import SimulationError

_TOKEN = re.compile(
    r"\s*(?:(?P<loc>\.loc\s+(\d+)\s+(\d+)[^\n]*)|(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<statement>[^;]+);)"
)
_OPERAND = re.compile(r"\s*(\{[^}]*\}|\[[^\]]*\]|[^,]+),?")


@dataclass(frozen=True)
class Statement:
    guard: str | None
    opcode: list[str]
    operands: list[str]
    place: str


@dataclass(frozen=True)
class Program:
    parameters: list[str]
    statements: list[Statement]
    labels: dict[str, int]


def parse(ptx: str, entry: str) -> Program:
    ptx = re.sub(r"//[^\n]*", "", ptx)
    header = re.search(rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)[^{{]*\{{", ptx)
    if header is None:
        raise SimulationError("unsupported", f"the PTX has no entry `{entry}`")
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
    program = Program([item.split()[-1] for item in header[1].split(",") if item.strip()], [], {})
    depth, position, place = 1, header.end(), ""
    while depth and (token := _TOKEN.match(ptx, position)):
        position = token.end()
        if token["loc"]:
            place = f"{files.get(token[2], '?')}:{token[3]}"
        elif token["brace"]:
            depth += 1 if token["brace"] == "{" else -1
        elif token["label"]:
            program.labels[token["label"]] = len(program.statements)
        elif not token["statement"].startswith("."):
            words = token["statement"].split()
            guard = words.pop(0)[1:] if words[0].startswith("@") else None
            operands = [operand.strip() for operand in _OPERAND.findall(" ".join(words[1:]))]
            program.statements.append(Statement(guard, words[0].split("."), operands, place))
    return program
