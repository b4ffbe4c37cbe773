"""Turns a `constant_key` into a digest that means the same in every process."""

from __future__ import annotations

import dis
import enum
import hashlib
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from cute_ir import Target

from ..tracing.state import UNSET, can_change
from .constants import ByIdentity

# What a trace computes with these depends on their arguments alone. Others, such as `os`, can see the world.
_SELF_CONTAINED = {
    *("cute_layout", "cute_ir", "ctm_py", "cute_py", "numpy", "ml_dtypes", "sympy", "builtins", "abc", "bisect"),
    *("collections", "contextlib", "copy", "dataclasses", "enum", "fractions", "functools", "itertools", "math"),
    *("operator", "reprlib", "struct", "types", "typing"),
}
_WAYS_OUT = {
    "open",
    "input",
    "eval",
    "exec",
    "globals",
    "vars",
    "getattr",
    "random",
    "fromfile",
    "loadtxt",
    "genfromtxt",
}
_IMPORT = dis.opmap["IMPORT_NAME"]


class NotPortable(Exception):
    """The key holds something that has a meaning only in this process, or that does not say all it depends on."""


def _named(module: str, name: str, strict: bool) -> str:
    package = module.partition(".")[0].lstrip("_")
    if strict and not can_change(module) and (package not in _SELF_CONTAINED or module.startswith("numpy.random")):
        raise NotPortable
    return f"{module}.{name}"


def _code_parts(code: CodeType, strict: bool) -> Any:
    meaning = code.co_code, code.co_consts, code.co_names, code.co_varnames, code.co_freevars, code.co_exceptiontable
    if not strict:
        return meaning
    if _WAYS_OUT.intersection(code.co_names) or _IMPORT in code.co_code[::2] or {"np", "load"} <= set(code.co_names):
        raise NotPortable
    return meaning, code.co_name, code.co_argcount, code.co_firstlineno, code.co_linetable  # PTX names its lines


def _text(value: Any, strict: bool) -> str:
    if value is UNSET:
        return "unset"
    if isinstance(value, ByIdentity):
        value = value.value
        if not isinstance(value, BuiltinFunctionType | np.ufunc) or not isinstance(
            getattr(value, "__self__", sys), ModuleType
        ):
            return _foreign(value, strict)
    if isinstance(value, tuple | list):
        return "(" + ",".join(_text(item, strict) for item in value) + ")"
    if isinstance(value, frozenset):
        return "{" + ",".join(sorted(_text(item, strict) for item in value)) + "}"
    if isinstance(value, CodeType):
        return _text(_code_parts(value, strict), strict)
    if isinstance(value, ModuleType):
        return _named(value.__name__, "", strict)
    if isinstance(value, type | FunctionType | BuiltinFunctionType | np.ufunc):
        line = value.__code__.co_firstlineno if isinstance(value, FunctionType) and strict else ""
        return _named(
            getattr(value, "__module__", "numpy"), f"{getattr(value, '__qualname__', value.__name__)}{line}", strict
        )
    plain = int | float | complex | str | bytes | range | enum.Enum | np.dtype | np.generic | Target
    if value is None or value is ... or isinstance(value, plain) or type(value).__module__.startswith("cute_layout"):
        return repr(value)
    return _foreign(value, strict)


def _foreign(value: Any, strict: bool) -> str:
    if strict:
        raise NotPortable
    return type(value).__qualname__


def exact_digest(key: Any) -> str | None:
    """Equal only for keys that trace to the same kernel; None where that cannot be promised."""
    try:
        return hashlib.sha256(_text(key, strict=True).encode()).hexdigest()
    except NotPortable:
        return None


def loose_digest(key: Any) -> str:
    """It ignores line numbers, and knows an opaque object by its type, so a wrong match must be harmless."""
    return hashlib.sha256(_text(key, strict=False).encode()).hexdigest()
