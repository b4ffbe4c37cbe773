"""Keeps the import paths of earlier releases working. Each package lists the modules of its own that have moved."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_NAMES: dict[str, str] = {}
_RELEASED_NAMES: dict[str, str] = {}


class _Redirect(MetaPathFinder, Loader):
    """It comes last, so it is asked only for modules that have no file. Both names then mean one module."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _NEW_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_NEW_NAMES[module.__name__])


sys.meta_path.append(_Redirect())


def moved(old_package: str, new_package: str, modules: str = "", **renamed: str) -> None:
    """`modules` kept their own names, and are separated by spaces."""
    for old, new in ({name: name for name in modules.split()} | renamed).items():
        _NEW_NAMES[f"{old_package}.{old}"] = f"{new_package}.{new}"
        _RELEASED_NAMES[f"{new_package}.{new}"] = f"{old_package}.{old}"


def released_name(module: str) -> str:
    return _RELEASED_NAMES.get(module, module)


def names_of_module(package: str) -> Callable[[str], object]:
    """The `__getattr__` of a package that has taken over the name of a module."""

    def find(name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_NEW_NAMES[package]), name)

    return find


moved("cute_ir", "cute_ir.types", "arithmetic dtypes narrow_floats numeric promotion")
moved("cute_ir", "cute_ir.ir", "core host memory output tensor_ops text tma tmem vectors views")
moved("cute_ir", "cute_ir.atoms", "descriptors tcgen05_descriptors", atoms="warps", tcgen05_atoms="tcgen05")
moved("cute_ir", "cute_ir.toolchain", "backend linking", toolchain="tools")
