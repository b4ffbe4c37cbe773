"""Finds backends by entry point."""

from __future__ import annotations

import functools
from importlib.metadata import entry_points

from cute_ir import Backend, KernelError
from cute_ir.toolchain.backend import ENTRY_POINT_GROUP

DEFAULT_BACKEND = "llvm"


@functools.cache
def find_backend(name: str) -> Backend:
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        remedy = f"Choose {' or '.join(sorted(installed.names))}." if installed else "Install cute-py with pip."
        raise KernelError(f"unknown backend {name!r}", remedy=remedy)
    backend: Backend = installed[name].load()()
    return backend
