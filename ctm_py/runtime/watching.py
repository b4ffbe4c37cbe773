"""Notices, in well under a microsecond, when anything that a function captures has changed."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Hashable
from types import CellType, FunctionType, ModuleType
from typing import Any

from ..tracing.state import UNSET, can_change, cell_value, names_used, slots_of
from .constants import constant_key, is_fixed


class Watch:
    """The `constant_key` of a function, and whether the globals, cells and objects behind it are as they were."""

    def __init__(self, function: Any) -> None:
        self._globals: list[tuple[Callable[[str], Any], str, Any]] = []
        self._others: list[tuple[Callable[[], Any], Any]] = []
        self._mutable: list[tuple[Any, tuple[str, ...], Hashable]] = []
        self._seen: set[tuple[int, tuple[str, ...]]] = set()
        self._visit(function, ())
        self.key = constant_key(function)
        self.can_change = bool(self._globals or self._others or self._mutable)

    def _visit_namespace(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in names:
            # Most absent names are attributes. Only a builtin can come to be hidden by a new global.
            if name in namespace or name in vars(builtins):
                self._globals.append((namespace.get, name, namespace.get(name)))
                self._visit(namespace.get(name), names)

    def _visit_cell(self, cell: CellType, names: tuple[str, ...]) -> None:
        self._others.append((functools.partial(cell_value, cell), cell_value(cell)))
        self._visit(cell_value(cell), names)

    def _visit(self, value: Any, names: tuple[str, ...]) -> None:
        if value is UNSET or is_fixed(value) or (id(value), names) in self._seen:
            return
        self._seen.add((id(value), names))
        if type(value) is tuple:
            for item in value:
                self._visit(item, names)
        elif getattr(getattr(value, "__dataclass_params__", None), "frozen", False) and not isinstance(value, type):
            self._visit(tuple(slots_of(value).values()), names)
        elif isinstance(value, ModuleType):
            self._visit_namespace(vars(value), names)
        elif isinstance(value, FunctionType):
            names = names_used(value.__code__)
            self._others.append((functools.partial(getattr, value, "__code__"), value.__code__))  # autoreload swaps it
            self._visit((value.__defaults__, *(value.__kwdefaults__ or {}).values()), names)
            for cell in value.__closure__ or ():
                self._visit_cell(cell, names)
            if can_change(value.__globals__.get("__name__", "")):
                self._visit_namespace(value.__globals__, names)
        else:
            self._mutable.append((value, names, constant_key(value, names=names)))

    def is_current(self) -> bool:
        for get, name, value in self._globals:
            if get(name) is not value:
                return False
        for read, value in self._others:
            if read() is not value:
                return False
        return not self._mutable or all(constant_key(value, names=names) == key for value, names, key in self._mutable)
