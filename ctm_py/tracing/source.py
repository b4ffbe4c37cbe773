"""Finds the syntax tree that a function was compiled from."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import os
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from .syntax import all_nodes, copied

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

# These depend on what else a module holds, and a notebook compiles its cells statement by statement.
_CALL_PLUMBING = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}
LIBRARY_FILES: dict[str, tuple[int, int]] = {}  # the size and the time of each at import, which the cache fills in


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """By first line, decorators included."""
    found: dict[int, list[Definition]] = {}
    for node in all_nodes(ast.parse(text)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> list[CodeType]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(nested_code(compile(text, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)))


def _meaning(code: CodeType) -> list[Any]:
    def argument(instruction: dis.Instruction) -> Any:
        if isinstance(instruction.argval, CodeType):
            return _meaning(instruction.argval)
        if isinstance(instruction.argval, frozenset):
            return instruction.argval
        return None if instruction.opcode in dis.hasjrel else repr(instruction.argval)

    instructions = (item for item in dis.get_instructions(code) if item.opname not in _CALL_PLUMBING)
    head = code.co_varnames, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & 0xC
    return [head, *((item.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(item)) for item in instructions)]


def _is_current(code: CodeType, text: str) -> bool:
    """Whether the text still says what was imported. pytest rewrites asserts, so their functions cannot be compared."""
    if any("@pytest_ar" in part.co_names for part in nested_code(code)):
        return True
    twins = (
        other
        for other in _compiled(text)
        if (other.co_name, other.co_firstlineno) == (code.co_name, code.co_firstlineno)
    )
    return any(other == code or _meaning(other) == _meaning(code) for other in twins)


def _span(node: ast.expr) -> tuple[tuple[int, int], tuple[int, int]]:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def _choose_lambda(code: CodeType, candidates: list[ast.Lambda]) -> ast.Lambda | None:
    """The innermost one whose body holds the code's instructions."""
    if len(candidates) == 1:
        return candidates[0]
    places: list[Any] = [
        ((place.lineno, place.col_offset), (place.end_lineno, place.end_col_offset))
        for item in dis.get_instructions(code)
        if (place := item.positions) and place.end_col_offset and item.opname != "RETURN_VALUE"
    ]
    holders = [
        node
        for node in candidates
        if places and all(_span(node.body)[0] <= start and end <= _span(node.body)[1] for start, end in places)
    ]
    return max(holders, key=_span, default=None)


def _library_definition(function: FunctionType) -> Definition | None:
    """Parses only the function's lines, if they are in a file of ours that has not been touched since its import."""
    code = function.__code__
    path = code.co_filename
    if code.co_name == "<lambda>" or function.__globals__.get("__file__") != path or not _is_untouched(path):
        return None
    lines = linecache.getlines(path)[code.co_firstlineno - 1 :]
    if not lines:
        return None
    depth = len(lines[0]) - len(lines[0].lstrip())
    last = max(line or 0 for part in nested_code(code) for _, line, _, _ in part.co_positions())
    end = last - code.co_firstlineno + 1
    while end < len(lines) and (not lines[end].strip() or lines[end][: depth + 1].isspace()):
        end += 1
    opening = "if 1:" if depth else ""
    try:
        tree: Any = ast.parse(opening + "\n" * (code.co_firstlineno - 1) + "".join(lines[:end]))
    except SyntaxError:
        return None
    node = tree.body[0].body[0] if depth else tree.body[0]
    return node if isinstance(node, ast.FunctionDef) and node.name == code.co_name else None


def _is_untouched(path: str) -> bool:
    try:
        return path in LIBRARY_FILES and LIBRARY_FILES[path] == ((status := os.stat(path)).st_size, status.st_mtime_ns)
    except OSError:
        return False


def find_definition(function: FunctionType) -> Definition | None:
    """A tree that the caller may change. None if there is no source text, or if it is newer than the function."""
    return _library_definition(function) or copied(_checked_definition(function))


def _checked_definition(function: FunctionType) -> Definition | None:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text or not _fits(code, text):
        linecache.checkcache(code.co_filename)  # the module may have been edited and reloaded
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        if not text or not _fits(code, text):
            return None
    nodes = _definitions(text).get(code.co_firstlineno, [])
    if code.co_name == "<lambda>":
        return _choose_lambda(code, [node for node in nodes if isinstance(node, ast.Lambda)])
    return next((node for node in nodes if getattr(node, "name", None) == code.co_name), None)


def _fits(code: CodeType, text: str) -> bool:
    try:
        return _is_current(code, text)
    except (SyntaxError, ValueError):
        return False
