"""Notices, in well under a microsecond, when anything that a function captures has changed."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

from ..tracing.state import UNSET, can_change, cell_value, names_used, slots_of
from .constants import constant_key, is_fixed


class Watch:
    """The `constant_key` of a function, and whether the globals, cells and objects behind it are as they were."""

    def __init__(self, function: Any) -> None:
        self.captured: list[tuple[Callable[[], Any], Any]] = []  # each function must still return that very object
        self._seen: set[tuple[int, tuple[str, ...]]] = set()
        self._visit(function, ())
        self.key = constant_key(function)

    def _expect(self, read: Callable[[], Any]) -> None:
        self.captured.append((read, read()))

    def _visit_namespace(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in names:
            # Most absent names are attributes. Only a builtin can come to be hidden by a new global.
            if name in namespace or name in vars(builtins):
                self._expect(functools.partial(namespace.get, name))
                self._visit(namespace.get(name), names)

    def _visit_cell(self, cell: CellType, names: tuple[str, ...]) -> None:
        self._expect(functools.partial(cell_value, cell))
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
            self._expect(functools.partial(getattr, value, "__code__"))  # autoreload swaps it
            self._visit((value.__defaults__, *(value.__kwdefaults__ or {}).values()), names)
            for cell in value.__closure__ or ():
                self._visit_cell(cell, names)
            if can_change(value.__globals__.get("__name__", "")):
                self._visit_namespace(value.__globals__, names)
        else:
            key = constant_key(value, names=names)
            self.captured.append((lambda: bool(constant_key(value, names=names) == key), True))

    def is_current(self) -> bool:
        return all(read() is value for read, value in self.captured)
