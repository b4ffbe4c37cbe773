"""The names by which a function's code reaches values that it was not given."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import NamedTuple

from .known import is_reflective

Path = tuple[str, ...]

_GIVEN_TO_GETATTR = ("__annotations__", "__builtins__", "__doc__", "__globals__", "__subclasses__")


class Names(NamedTuple):
    """Each path is a variable and the attributes taken of it at once: `("config", "SCALE")` for `config.SCALE`.

    `attributes` are those that it takes of other values. `hazard` says what the code does, if anything, that reaches
    values by no such path.
    """

    globals: tuple[Path, ...]
    captured: tuple[Path, ...]
    attributes: frozenset[str]
    hazard: str | None


@functools.lru_cache(maxsize=4096)
def names_of(code: CodeType) -> Names:
    """Of the code, and of the functions and classes that it defines."""
    global_paths: list[list[str]] = []
    captured_paths: list[list[str]] = []
    path: list[str] = []
    attributes: set[str] = set()
    hazard = None
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            path.append(name)
            if not (global_paths and path is global_paths[-1]):
                attributes.add(name)
            hazard = f"the attribute `{name}`" if is_reflective(name) else hazard
            continue
        path = [name]
        if operation == "IMPORT_NAME":
            hazard = f"an import of `{name}`"
        elif operation.endswith("DEREF"):
            captured_paths.append(path)
        elif operation.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME")) and name[0] != "@":  # pytest's asserts add those
            global_paths.append(path)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_of(constant)
            global_paths += map(list, inner.globals)
            captured_paths += map(list, inner.captured)
            attributes |= inner.attributes
            hazard = hazard or inner.hazard
        elif type(constant) is str and constant in _GIVEN_TO_GETATTR:
            hazard = f"the attribute `{constant}`"
    captured = (tuple(path) for path in captured_paths if path[0] in code.co_freevars)
    return Names(
        tuple(dict.fromkeys(map(tuple, global_paths))), tuple(dict.fromkeys(captured)), frozenset(attributes), hazard
    )
