"""Comparing snapshots shows which slots a path changed, whoever changed them, and restoring one undoes the path."""

from __future__ import annotations

import collections
import functools
import gc
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, MappingView
from types import BuiltinMethodType, CellType, FunctionType, MappingProxyType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from .kinds import Holder, is_opaque
from .state import (
    CONTENTS,
    ORDER,
    UNSET,
    Witness,
    assign,
    can_change,
    cell_value,
    globals_used,
    hidden_contents,
    names_used,
    same,
    slots_of,
)

_FROZEN = tuple, frozenset
# What an object of each class leads to, besides the values in its slots.
_HELD: dict[Any, Callable[[Any], Iterable[Any]]] = {
    type: lambda cls: cls.__bases__,
    functools.partial: lambda partial: (partial.func, partial.args, partial.keywords),
    property: lambda accessors: (accessors.fget, accessors.fset),
    staticmethod | classmethod: lambda method: (method.__func__,),
    MappingView | MappingProxyType: gc.get_referents,
    weakref.ref: lambda reference: (reference(),),
    MethodWrapperType: lambda method: (method.__self__,),
    BuiltinMethodType: lambda method: () if isinstance(method.__self__, ModuleType) else (method.__self__,),
    dict | list: hidden_contents,
    Holder: lambda holder: holder.held(),
}


@functools.cache
def _held_by(cls: Any) -> Callable[[Any], Iterable[Any]] | None:
    return next((held for kind, held in _HELD.items() if issubclass(cls, kind)), None)


def _are_identical(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a.values(), b.values())) and all(map(operator.is_, a, b))


def _are_alike(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return len(a) == len(b) and all(map(same, a.values(), b.values())) and all(map(operator.is_, a, b))


def _differ_in_order(tables: list[dict[Any, Any]]) -> bool:
    first = tables[0]
    return any(table.keys() == first.keys() and list(table) != list(first) for table in tables[1:])


class Snapshot:
    """The slots of every object that can be reached from `roots` or `uncounted`, and of those that `earlier` saw.

    `references` counts only what `roots` lead to.
    """

    def __init__(self, roots: Iterable[Any], earlier: Snapshot | None = None, uncounted: Iterable[Any] = ()) -> None:
        self.owners: dict[int, Any] = {}
        self.slots: dict[int, dict[Any, Any]] = {}
        self.references: dict[int, int] = collections.defaultdict(int)
        self.namespaces: set[int] = set()
        self._modules: dict[int, ModuleType] = {}
        self._names: set[str] = set()
        self._visit(list(roots))
        reachable = self.references.copy()
        self._visit(list(uncounted))
        if earlier is not None:
            unseen = earlier.owners.keys() - self.owners.keys() - earlier.namespaces
            self._visit([owner for key, owner in earlier.owners.items() if key in unseen])
            for key in earlier.namespaces:
                self._visit(self._watch(earlier.owners[key], earlier.slots[key]))
        self.references = reachable

    def include(self, thing: Any) -> None:
        """Adds an object that was there all along, out of reach, and that has not changed since."""
        reachable = self.references.copy()
        self._visit([thing])
        self.references = reachable
        self.references[id(thing)] += 1

    def _visit(self, pending: list[Any]) -> None:
        owners, slots, references = self.owners, self.slots, self.references
        while pending:
            thing = pending.pop()
            cls = thing.__class__
            if cls is CellType:  # most of all objects are
                if (key := id(thing)) in owners:
                    continue
                try:
                    value = thing.cell_contents
                except ValueError:
                    value = UNSET
                owners[key], slots[key] = thing, {CONTENTS: value}
                thing, cls = value, value.__class__
                if cls is CellType:
                    pending.append(thing)
                    continue
            if thing is UNSET or is_opaque(cls) or cls is Witness:
                continue
            if cls is tuple:
                pending += thing
            elif (key := id(thing)) in references and key in owners:
                references[key] += 1
            elif cls is FunctionType or cls is list or cls is dict:  # which spares most objects the tests below
                pending += self._count(thing)
            elif isinstance(thing, type):
                if isinstance(thing.__module__, str) and can_change(thing.__module__):
                    pending += self._count(thing)
            elif isinstance(thing, _FROZEN):
                pending += (*thing, cls)
            elif cls is MethodType:
                pending += (thing.__self__, thing.__func__)
            elif not isinstance(thing, ModuleType):
                pending += self._count(thing)
            elif can_change(thing.__name__):
                self._modules[key] = thing
                pending += self._watch(vars(thing), self._names)

    def _count(self, thing: Any) -> Iterable[Any]:
        self.references[id(thing)] += 1
        return () if id(thing) in self.owners else self._enter(thing)

    def _enter(self, thing: Any) -> list[Any]:
        """Records a new object, and returns what it holds."""
        self.owners[id(thing)] = thing
        if isinstance(thing, FunctionType):
            return self._enter_function(thing)
        slots = self.slots[id(thing)] = slots_of(thing)
        held = [*slots.values(), thing.__class__]
        if more := _held_by(thing.__class__):
            held += more(thing)
        elif type(slots.get(CONTENTS)) is Witness:
            held += hidden_contents(thing)
        return held

    def _enter_function(self, function: FunctionType) -> list[Any]:
        slots = self.slots[id(function)] = {**function.__dict__}
        held = [*slots.values(), *(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if can_change(function.__globals__.get("__name__", "")):
            names = names_used(function.__code__)
            self._names.update(names)
            held += self._watch(function.__globals__, globals_used(function.__code__))
            held += (value for module in self._modules.values() for value in self._watch(vars(module), names))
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

    def _outdated(self) -> Iterator[tuple[int, dict[Any, Any], dict[Any, Any]]]:
        """The objects whose slots no longer hold the very same values: the id, the slots then, and the slots now."""
        owners = self.owners
        for key, saved in self.slots.items():
            if type(owner := owners[key]) is CellType:
                if cell_value(owner) is saved[CONTENTS]:
                    continue
            elif type(owner) is FunctionType and not saved and not owner.__dict__:
                continue
            if not _are_identical(saved, current := self._current(key)):
                yield key, saved, current

    def is_current(self) -> bool:
        """Whether nothing has changed since, which takes a third of the time of another snapshot."""
        return all(_are_alike(saved, current) for _, saved, current in self._outdated())

    def restore(self) -> list[Any]:
        """Returns the objects that have changed and cannot be put back."""
        lost = []
        for key, saved, current in self._outdated():
            owner = self.owners[key]
            if isinstance(owner, list):
                owner[:] = saved.values()
                continue
            if isinstance(owner, dict) and key not in self.namespaces and list(current) != list(saved):
                owner.clear()  # the order of its keys must come back too
                current = {}
            for name in (*saved, *(name for name in current if name not in saved)):
                value = saved.get(name, UNSET)
                if same(value, current.get(name, UNSET)):
                    continue
                if type(value) is Witness:
                    lost.append(owner)
                else:
                    assign(owner, name, value)
        return lost

    def _changed_in(self, other: Snapshot) -> Iterator[int]:
        owners, theirs = self.owners, other.slots
        for key, own in self.slots.items():
            if (table := theirs.get(key)) is not None:
                is_cell = type(owners[key]) is CellType
                if not (own[CONTENTS] is table[CONTENTS] if is_cell else _are_identical(own, table)):
                    yield key

    def differences(self, others: list[Snapshot]) -> Iterator[tuple[Any, Any, list[Any]]]:
        """(owner, key, value in each snapshot) for the slots that differ, of the objects that all of them saw."""
        changed = {key for other in others if other is not self for key in self._changed_in(other)}
        for key in [key for key in self.slots if key in changed]:
            tables = [self.slots[key], *[other.slots[key] for other in others if key in other.slots]]
            if len(tables) > len(others):
                if isinstance(self.owners[key], dict) and key not in self.namespaces and _differ_in_order(tables):
                    yield self.owners[key], ORDER, [Witness(tuple(table)) for table in tables]
                for name in dict.fromkeys(name for table in tables for name in table):
                    if key in self.namespaces and not all(name in table for table in tables):
                        continue
                    values = [table.get(name, UNSET) for table in tables]
                    if not all(same(values[0], value) for value in values[1:]):
                        yield self.owners[key], name, values
