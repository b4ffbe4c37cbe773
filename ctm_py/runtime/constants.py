"""Keys for compile-time values, such that values with equal keys trace to the same kernel."""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Hashable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cute_ir.source import is_user_module

from ..tracing.state import UNSET, Immutable, can_change, cell_value, globals_used, names_used, slots_of

_PLAIN = {int, bool, str, bytes, type(None), range, object}


class ByIdentity:
    """Keeps the object alive, so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value


def is_fixed(value: Any) -> bool:
    """Whether the value means the same for as long as it exists."""
    if type(value) in _PLAIN or isinstance(value, float | np.generic | enum.Enum | np.dtype):
        return True
    if isinstance(value, type | ModuleType):
        return not can_change(value.__module__ if isinstance(value, type) else value.__name__)
    if isinstance(value, FunctionType):
        return not value.__closure__ and not can_change(value.__globals__.get("__name__", ""))
    return type(value).__module__.startswith("cute_layout")


def constant_key(value: Any, seen: dict[int, int] | None = None, names: tuple[str, ...] = ()) -> Hashable:
    """A function's key covers its code, and the values of the globals and captured variables that it names."""
    kind: Any = type(value)
    if is_fixed(value):
        return kind, repr(value) if isinstance(value, float | np.generic) else value
    seen = {} if seen is None else seen
    if not isinstance(value, tuple | ModuleType):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)

    def keys(items: Any, names: tuple[str, ...] = ()) -> Hashable:
        return tuple([constant_key(item, seen, names) for item in items])

    if isinstance(value, FunctionType):
        code = value.__code__
        used = names_used(code)
        held = [*map(cell_value, value.__closure__ or ()), value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        if can_change(value.__globals__.get("__name__", "")):
            held += [value.__globals__.get(name, UNSET) for name in globals_used(code)]
        return code, code.co_filename, keys(held, used)
    if isinstance(value, ModuleType):
        members = {name: vars(value)[name] for name in names if name in vars(value)}
        return value, tuple(
            constant_key(item, seen, tuple(n for n in names if n != name)) for name, item in members.items()
        )
    if isinstance(value, tuple | list):
        return constant_key(kind, seen), keys(value, names)
    if isinstance(value, set | frozenset):
        return kind, keys(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, MethodType):
        return keys((value.__self__, value.__func__))
    if isinstance(value, functools.partial):
        return keys((value.func, value.args, value.keywords))
    if isinstance(value, property | staticmethod | classmethod):
        return constant_key(value.fget if isinstance(value, property) else value.__func__, seen)
    if isinstance(value, type):
        own = [item for name, item in slots_of(value).items() if not name.startswith("_abc")]
        return value, keys(own), keys(value.__bases__)
    is_ours = kind.__module__.partition(".")[0] in ("cute_ir", "ctm_py", "cute_py") and not isinstance(value, Immutable)
    if isinstance(value, dict) or is_ours or is_user_module(kind.__module__) or kind.__name__ == "SimpleNamespace":
        slots = slots_of(value)
        return constant_key(kind, seen), keys(slots), keys(slots.values(), names)
    return ByIdentity(value)
