"""Sends other frameworks' launches to the simulator. An adapter is imported only once the script imports its framework.

Adapters stay for the life of the process.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple

from ..session import Session
from .patching import AdapterError

__all__ = ["AdapterError", "install", "untested"]


class _Framework(NamedTuple):
    name: str
    adapter: str
    tested: tuple[str, ...]


_FRAMEWORKS = {
    "torch": _Framework("torch", "torch_cuda", ("2.11", "2.13")),
    "triton": _Framework("Triton", "triton_driver", ("3.6", "3.9")),
    "cutlass": _Framework("CuTeDSL", "cutedsl", ("4.8",)),
}
_adapted: list[str] = []


def _version(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__version__", "of an unknown version"))


def _tested_with(package: str) -> str:
    name, _, tested = _FRAMEWORKS[package]
    return f"this is {name} {_version(package)}, and cute-sim is tested with {' and '.join(tested)}"


def untested() -> list[str]:
    """A sentence for each framework in use whose version the adapter has not been tested with."""
    releases = {package: ".".join(_version(package).split(".")[:2]) for package in _adapted}
    return [_tested_with(package) for package in _adapted if releases[package] not in _FRAMEWORKS[package].tested]


def _adapt(package: str, session: Session) -> None:
    framework = _FRAMEWORKS[package]
    try:
        importlib.import_module(f"{__name__}.{framework.adapter}").install(session)
    except Exception as error:
        cause = f"the adapter for {framework.name} failed ({type(error).__name__}: {error})"
        raise AdapterError(f"{cause}: {_tested_with(package)}") from error
    _adapted.append(package)


class _Loader(importlib.abc.Loader):
    """Runs a package's own loader, and then its adapter."""

    def __init__(self, loader: importlib.abc.Loader, session: Session) -> None:
        self.loader, self.session = loader, session

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _adapt(module.__name__, self.session)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, session: Session) -> None:
        self.session = session

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _FRAMEWORKS:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.session)
        return spec


def install(session: Session) -> None:
    """From now on, every launch of this process runs in the simulator, as `session` says."""
    session.activate()
    if session.arch:
        os.environ["CUTE_DSL_ARCH"] = session.arch  # which is read as CuTeDSL is imported
    sys.meta_path.insert(0, _Finder(session))
    for package in [package for package in _FRAMEWORKS if package in sys.modules]:
        _adapt(package, session)
