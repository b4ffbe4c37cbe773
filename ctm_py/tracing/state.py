"""Snapshots of the Python state that traced code can reach.

A *slot* is one place that holds a value: a variable's cell, an attribute, a list item, a dict entry or a global.
Comparing snapshots shows which slots a path changed, whoever changed them, and restoring one undoes the path.
"""

from __future__ import annotations

import collections
import enum
import functools
import operator
import random
from collections.abc import Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, Final

import numpy as np

from cute_ir.core import Value
from cute_ir.source import is_user_module

UNSET: Final = object()
CONTENTS: Final = "<contents>"  # the one slot of a cell, or of an object whose changes can be seen but not carried

_ATOMS = {int, float, bool, str, bytes, complex, type(None), range, CodeType}
_LARGEST_WATCHED_ARRAY = 1 << 16


class Immutable:
    """A library value that never changes, and that snapshots need not look into.

    One that can differ by path says what it is made of, with `__parts__()` and `__from_parts__(parts)`.
    """

    __slots__ = ()


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


@functools.lru_cache(maxsize=4096)
def names_used(code: CodeType) -> tuple[str, ...]:
    nested = (name for part in code.co_consts if isinstance(part, CodeType) for name in names_used(part))
    return tuple(dict.fromkeys((*code.co_names, *nested)))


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
def _is_opaque(cls: Any) -> bool:
    if cls in _ATOMS or issubclass(cls, Value | Immutable | enum.Enum | np.generic | np.dtype):
        return True
    package = str(cls.__module__).partition(".")[0]
    return package in ("cute_layout", "cute_ir", "torch", "jax", "cupy", "sympy", "logging", "typing", "_pytest")


def _witness(thing: Any) -> Any:
    """Something that compares equal as long as an object with hidden state stays the same; else UNSET."""
    if isinstance(thing, set | collections.deque):
        return [id(item) for item in thing]
    if isinstance(thing, bytearray):
        return bytes(thing)
    if isinstance(thing, np.ndarray):
        return (
            thing.tobytes() if thing.nbytes <= _LARGEST_WATCHED_ARRAY else thing.flat[:: thing.size // 1024].tobytes()
        )
    if isinstance(thing, GeneratorType):
        frame = thing.gi_frame
        return frame and (frame.f_lasti, [id(value) for value in frame.f_locals.values()])
    if isinstance(thing, random.Random | np.random.Generator):
        return thing.getstate() if isinstance(thing, random.Random) else repr(thing.bit_generator.state)
    if isinstance(thing, Iterator) and not is_user_module(type(thing).__module__):
        return operator.length_hint(thing), repr(thing)
    return UNSET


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
    if isinstance(owner, CellType):
        return {CONTENTS: cell_value(owner)}
    if isinstance(owner, list):
        return dict(enumerate(owner))
    if isinstance(owner, dict):
        return dict(owner)
    if isinstance(owner, type):
        return {name: value for name, value in vars(owner).items() if not name.startswith("__") or callable(value)}
    if (witness := _witness(owner)) is not UNSET:
        return {CONTENTS: Witness(witness)}
    declared = {name: getattr(owner, name, UNSET) for name in _declared_slots(owner.__class__)}
    return {**declared, **getattr(owner, "__dict__", {})}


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


class Snapshot:
    """The slots of every object that can be reached from `roots`, and of those that `earlier` saw."""

    def __init__(self, roots: Iterable[Any], earlier: Snapshot | None = None) -> None:
        self.owners: dict[int, Any] = {}
        self.slots: dict[int, dict[Any, Any]] = {}
        self.references: collections.Counter[int] = collections.Counter()
        self.namespaces: set[int] = set()
        self._modules: dict[int, ModuleType] = {}
        self._names: set[str] = set()
        self._visit(list(roots))
        if earlier is not None:
            reachable = self.references.copy()
            self._visit(
                [
                    owner
                    for key, owner in earlier.owners.items()
                    if key not in self.owners and key not in earlier.namespaces
                ]
            )
            self.references = reachable

    def _visit(self, pending: list[Any]) -> None:
        while pending:
            thing = pending.pop()
            if thing is UNSET or _is_opaque(thing.__class__) or type(thing) is Witness:
                continue
            if isinstance(thing, tuple | frozenset):
                pending += thing
            elif isinstance(thing, MethodType):
                pending += (thing.__self__, thing.__func__)
            elif isinstance(thing, ModuleType):
                if is_user_module(thing.__name__) and self._modules.setdefault(id(thing), thing):
                    pending += self._watch(vars(thing), self._names)
            else:
                self.references[id(thing)] += 1
                if id(thing) not in self.owners:
                    pending += self._enter(thing)

    def _enter(self, thing: Any) -> list[Any]:
        """Records a new object, and returns what it holds."""
        if isinstance(thing, type) and not is_user_module(thing.__module__):
            return []
        self.owners[id(thing)] = thing
        slots = self.slots[id(thing)] = slots_of(thing)
        held = [*slots.values(), *(thing.__bases__ if isinstance(thing, type) else [type(thing)])]
        if isinstance(thing, FunctionType):
            held += (*(thing.__closure__ or ()), thing.__defaults__, thing.__kwdefaults__)
            if is_user_module(thing.__globals__.get("__name__", "")):
                names = names_used(thing.__code__)
                self._names.update(names)
                held += self._watch(thing.__globals__, names)
                held += (value for module in self._modules.values() for value in self._watch(vars(module), names))
        elif isinstance(thing, functools.partial):
            held += (thing.func, thing.args, thing.keywords)
        elif isinstance(thing, property):
            held += (thing.fget, thing.fset)
        elif isinstance(thing, staticmethod | classmethod):
            held.append(thing.__func__)
        elif isinstance(thing, BuiltinMethodType) and not isinstance(thing.__self__, ModuleType):
            held.append(thing.__self__)
        return held

    def _watch(self, namespace: dict[str, Any], names: Iterable[str]) -> list[Any]:
        """Records the globals of these names, and returns the new ones."""
        self.owners[id(namespace)] = namespace
        self.namespaces.add(id(namespace))
        slots = self.slots.setdefault(id(namespace), {})
        new = {name: namespace.get(name, UNSET) for name in names if name not in slots and not name.startswith("__")}
        slots.update(new)
        return list(new.values())

    def _current(self, key: int) -> dict[Any, Any]:
        owner = self.owners[key]
        return {name: owner.get(name, UNSET) for name in self.slots[key]} if key in self.namespaces else slots_of(owner)

    def restore(self) -> None:
        for key, saved in self.slots.items():
            owner, current = self.owners[key], self._current(key)
            if isinstance(owner, list):
                owner[:] = saved.values()
                continue
            for name in (*saved, *(name for name in current if name not in saved)):
                value = saved.get(name, UNSET)
                if not same(value, current.get(name, UNSET)) and type(value) is not Witness:
                    assign(owner, name, value)

    def differences(self, others: list[Snapshot]) -> Iterator[tuple[Any, Any, list[Any]]]:
        """(owner, key, value in each snapshot) for the slots that differ, of the objects that all of them saw."""
        for key, own in self.slots.items():
            if all(key in other.slots for other in others):
                tables = [own, *(other.slots[key] for other in others)]
                for name in dict.fromkeys(name for table in tables for name in table):
                    if key in self.namespaces and not all(name in table for table in tables):
                        continue
                    values = [table.get(name, UNSET) for table in tables]
                    if not all(same(values[0], value) for value in values[1:]):
                        yield self.owners[key], name, values
