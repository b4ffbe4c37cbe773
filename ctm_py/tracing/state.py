"""The Python state that traced code can reach.

A *slot* is one place that holds a value: a variable's cell, an attribute, a list item, a dict entry or a global.
"""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import threading
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any, Final

import numpy as np

from cute_ir.source import is_user_module

from .kinds import ATOMS, hidden_state, is_opaque, is_sealed, witness_for
from .kinds import Immutable as Immutable

UNSET: Final = object()
CONTENTS: Final = "<contents>"  # the one slot of a cell, or of an object whose changes can be seen but not carried
ORDER: Final = "<order>"  # of a dict's keys


@functools.cache
def can_change(module: str) -> bool:
    """Whether a module's globals and classes may change. The library's kernels count as user code, but keep none."""
    return is_user_module(module) and not module.startswith("cute_py.")


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


@functools.lru_cache(maxsize=4096)
def names_used(code: CodeType) -> tuple[str, ...]:
    nested = (name for part in code.co_consts if isinstance(part, CodeType) for name in names_used(part))
    return tuple(dict.fromkeys((*code.co_names, *nested)))


@functools.lru_cache(maxsize=4096)
def globals_used(code: CodeType) -> tuple[str, ...]:
    """Those of `names_used` that are not just attributes."""
    own = (item.argval for item in dis.get_instructions(code) if item.opname.endswith(("_GLOBAL", "_NAME")))
    nested = (name for part in code.co_consts if isinstance(part, CodeType) for name in globals_used(part))
    return tuple(dict.fromkeys((*own, *nested)))


@functools.cache
def _declared_slots(cls: Any) -> tuple[str, ...]:
    written_in_python = (base for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(
        name
        for base in written_in_python
        for name, item in vars(base).items()
        if isinstance(item, MemberDescriptorType)
    )


@functools.cache
def _is_container(cls: Any) -> bool:
    return issubclass(cls, list | dict | type)


def hidden_contents(thing: Any) -> Iterable[Any]:
    """What an object holds besides its slots."""
    if isinstance(thing, dict):
        return (*thing, getattr(thing, "__dict__", None), getattr(thing, "default_factory", None))
    if isinstance(thing, list):
        return (getattr(thing, "__dict__", None),)
    if isinstance(thing, np.ndarray):
        return thing.flat if thing.dtype == object else ()
    if isinstance(thing, GeneratorType):
        frame = thing.gi_frame
        is_ours = frame is None or frame.f_globals.get("__name__", "").startswith(("cute_", "ctm_py"))
        return () if is_ours else gc.get_referents(thing)
    if isinstance(thing, Iterator):  # such as zip, which holds others
        return gc.get_referents(thing)
    state = hidden_state(thing)
    return state if isinstance(state, tuple) else ()  # such as the members of a set


def _usable_by(thing: Any) -> Iterable[Any]:
    """What untraced code may go on to use. The user's functions and objects are traced, and answer for themselves."""
    if isinstance(thing, FunctionType):
        if not inspect.isgeneratorfunction(thing) or not can_change(thing.__globals__.get("__name__", "")):
            return ()
        return (*(thing.__closure__ or ()), *map(thing.__globals__.get, globals_used(thing.__code__)))
    if isinstance(thing, tuple | list) or (isinstance(thing, GeneratorType) and thing.__name__ == "<genexpr>"):
        return [item for item in gc.get_referents(thing) if isinstance(item, Iterator)]
    module = str(thing.__class__.__module__)
    is_traced = is_user_module(module) or module.startswith(("cute_", "ctm_py"))
    return () if is_traced and not witness_for(thing.__class__) else gc.get_referents(thing)


def sealed_parts(thing: Any) -> Iterator[Any]:
    """The sealed objects that code may change if it is handed this one."""
    pending, seen = [thing], {}
    while pending:
        part = pending.pop()
        if id(part) in seen or is_opaque(part.__class__) or isinstance(part, type | ModuleType):
            continue
        seen[id(part)] = part
        pending += _usable_by(part)
        if not isinstance(part, CellType) and not inspect.isroutine(part) and is_sealed(part):
            yield part


class Witness:
    """The contents of an object that cannot be put back or carried."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents


def _alike(a: Any, b: Any) -> bool:
    if type(a) is type(b) is tuple and a is not b:
        return len(a) == len(b) and all(map(_alike, a, b))
    return same(a, b)


def same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is Witness:
        return _alike(a.contents, b.contents)
    return repr(a) == repr(b) if type(a) is float else type(a) in ATOMS and a == b


def slots_of(owner: Any) -> dict[Any, Any]:
    if type(owner) is CellType:
        return {CONTENTS: cell_value(owner)}
    if _is_container(cls := owner.__class__):
        if isinstance(owner, type):
            return {name: value for name, value in vars(owner).items() if not name.startswith("__") or callable(value)}
        return dict(enumerate(owner)) if isinstance(owner, list) else dict(owner)
    declared = _declared_slots(cls)
    slots = {name: getattr(owner, name, UNSET) for name in declared} if declared else {}
    slots.update(getattr(owner, "__dict__", ()))
    if witness_for(cls):
        slots[CONTENTS] = Witness(hidden_state(owner))
    return slots


def assign(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, CellType):
        key = "cell_contents"
    elif isinstance(owner, threading.local):
        owner = vars(owner)
    if isinstance(owner, list | dict):
        if value is UNSET:
            owner.pop(key)
        else:
            owner[key] = value
    elif value is not UNSET:
        (setattr if isinstance(owner, type) else object.__setattr__)(owner, key, value)
    elif isinstance(owner, type) or not isinstance(owner, CellType) or cell_value(owner) is not UNSET:
        (delattr if isinstance(owner, type) else object.__delattr__)(owner, key)
