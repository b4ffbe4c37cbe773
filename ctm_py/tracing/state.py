"""The Python state that traced code can reach.

A *slot* is one place that holds a value: a variable's cell, an attribute, a list item, a dict entry or a global.
"""

from __future__ import annotations

import array
import collections
import dis
import enum
import functools
import gc
import operator
import random
import zlib
from collections.abc import Iterable, Iterator
from types import (
    CellType,
    CodeType,
    GeneratorType,
    MemberDescriptorType,
)
from typing import Any, Final

import numpy as np

from cute_ir.core import Builder, Value
from cute_ir.source import is_user_module

UNSET: Final = object()
CONTENTS: Final = "<contents>"  # the one slot of a cell, or of an object whose changes can be seen but not carried

_ATOMS = {int, float, bool, str, bytes, complex, type(None), range, CodeType}


class Immutable:
    """A library value that never changes, and that snapshots need not look into.

    One that can differ by path says what it is made of, with `__parts__()` and `__from_parts__(parts)`.
    """

    __slots__ = ()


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
def is_opaque(cls: Any) -> bool:
    if cls in _ATOMS or issubclass(cls, Value | Builder | Immutable | enum.Enum | np.generic | np.dtype):
        return True
    package = str(cls.__module__).partition(".")[0]
    return package in ("cute_layout", "cute_ir", "torch", "jax", "cupy", "sympy", "logging", "typing", "_pytest")


@functools.cache
def _has_only_attributes(cls: Any) -> bool:
    hidden: Any = set | collections.deque | bytearray | array.array | np.ndarray | random.Random | np.random.Generator
    if issubclass(cls, list | dict | type | hidden):
        return False
    return not issubclass(cls, Iterator) or is_user_module(cls.__module__)


def _witness(thing: Any) -> Any:
    """Something that compares equal as long as an object with hidden state stays the same."""
    if isinstance(thing, set | collections.deque):
        return [id(item) for item in thing]
    if isinstance(thing, bytearray | array.array):
        return bytes(thing)
    if isinstance(thing, np.ndarray):
        return thing.shape, zlib.crc32(thing.tobytes())
    if isinstance(thing, GeneratorType):
        frame = thing.gi_frame
        return frame and (frame.f_lasti, [id(value) for value in frame.f_locals.values()])
    if isinstance(thing, random.Random | np.random.Generator):
        return thing.getstate() if isinstance(thing, random.Random) else repr(thing.bit_generator.state)
    return operator.length_hint(thing), repr(thing)


def hidden_contents(thing: Any) -> Iterable[Any]:
    """What an object holds besides its slots."""
    if isinstance(thing, dict):
        return (*thing, getattr(thing, "__dict__", None))
    if isinstance(thing, list):
        return (getattr(thing, "__dict__", None),)
    if isinstance(thing, set | collections.deque):
        return thing
    if isinstance(thing, np.ndarray):
        return thing.flat if thing.dtype == object else ()
    if isinstance(thing, GeneratorType):
        frame = thing.gi_frame
        return gc.get_referents(thing) if frame and is_user_module(frame.f_globals.get("__name__", "")) else ()
    return gc.get_referents(thing) if isinstance(thing, Iterator) else ()  # such as zip, which holds others


class Witness:
    """The contents of an object that cannot be put back or carried."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents


def same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is Witness:
        return bool(a.contents == b.contents)
    return repr(a) == repr(b) if type(a) is float else type(a) in _ATOMS and a == b


def slots_of(owner: Any) -> dict[Any, Any]:
    if type(owner) is CellType:
        return {CONTENTS: cell_value(owner)}
    if _has_only_attributes(owner.__class__):
        return {name: getattr(owner, name, UNSET) for name in _declared_slots(owner.__class__)} | getattr(
            owner, "__dict__", {}
        )
    if isinstance(owner, list):
        return dict(enumerate(owner))
    if isinstance(owner, dict):
        return dict(owner)
    if isinstance(owner, type):
        return {name: value for name, value in vars(owner).items() if not name.startswith("__") or callable(value)}
    return {CONTENTS: Witness(_witness(owner))}


def assign(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, CellType):
        key = "cell_contents"
    if isinstance(owner, list | dict):
        if value is UNSET:
            owner.pop(key)
        else:
            owner[key] = value
    elif value is not UNSET:
        (setattr if isinstance(owner, type) else object.__setattr__)(owner, key, value)
    elif isinstance(owner, type) or not isinstance(owner, CellType) or cell_value(owner) is not UNSET:
        (delattr if isinstance(owner, type) else object.__delattr__)(owner, key)
