"""Builds on disk, by their IR and the compilers. A call of library code alone also finds its build without a trace."""

from __future__ import annotations

import base64
import dataclasses
import functools
import hashlib
import os
import sys
from typing import Any

import ml_dtypes
import numpy as np

from cute_ir import Binary, Resources
from cute_ir.ir.core import Module
from cute_ir.toolchain import linking
from cute_ir.toolchain import tools as toolchain

from ...tracing.source import LIBRARY_FILES
from .known import OUR_FOLDERS, library_settings, origin_of
from .store import Store

_BUILDS, _CALLS = Store("builds", version=2), Store("calls", version=1)
# Another backend's version is not known, so its builds are not kept.
_COMPILERS = {"llvm": "llvmlite", "cutlass-mlir": "cutlass"}


def _digest(plain: Any) -> str:
    return hashlib.sha256(repr(plain).encode()).hexdigest()


def _stamp(path: str | None) -> Any:
    return path and (path, (status := os.stat(path)).st_size, status.st_mtime_ns)


def _library_stamps() -> list[Any]:
    walked = ((parent, names) for folder in OUR_FOLDERS for parent, _, names in os.walk(folder))
    return sorted(
        _stamp(os.path.join(parent, name)) for parent, names in walked for name in names if name.endswith(".py")
    )


# Taken at import, since a file edited later is not the one that this process runs.
_STAMPS = _library_stamps()
LIBRARY_FILES.update({path: (size, time) for path, size, time in _STAMPS})
_LIBRARY = _digest((_STAMPS, sys.version, sys.flags.optimize, np.__version__, ml_dtypes.__version__))


@functools.cache
def _tools(backend: str) -> Any:
    files = origin_of(_COMPILERS[backend]), toolchain.find_tool("ptxas"), toolchain.find_libdevice()
    return _LIBRARY, backend, *map(_stamp, files)


def build_key(backend: str, module: Module, ir_digest: str) -> str | None:
    """None if builds of this backend cannot be shared between processes."""
    if backend not in _COMPILERS:
        return None
    linker = linking.nvjitlink().version() if toolchain.external_code(module) else None
    return _digest((_tools(backend), linker, ir_digest))


def read_build(key: str) -> Binary | None:
    record = _BUILDS.read(key)
    if record is None:
        return None
    fields = record["binary"]
    fields["cubin"] = fields["cubin"] and base64.b64decode(fields["cubin"])
    fields["resources"] = fields["resources"] and Resources(**fields["resources"])
    return Binary(**{**fields, "warnings": tuple(fields["warnings"])})


def write_build(key: str, binary: Binary) -> None:
    cubin = binary.cubin and base64.b64encode(binary.cubin).decode()
    _BUILDS.write(key, {"binary": {**dataclasses.asdict(binary), "cubin": cubin}})


def _was_edited() -> bool:
    """Whether a file of the library has been edited, which a notebook may since have imported again."""
    try:
        return any(_stamp(stamp[0]) != stamp for stamp in _STAMPS)
    except OSError:
        return True


def call_key(backend: str, call: Any) -> str | None:
    """`call` is plain data that decides the trace, given the library. None if this process has patched its code."""
    settings = library_settings() if backend in _COMPILERS else None
    return None if settings is None or _was_edited() else _digest((_tools(backend), settings, call))


def read_call(key: str) -> tuple[dict[str, Any], Binary] | None:
    """The manifest's JSON, and the build."""
    record = _CALLS.read(key)
    binary = read_build(record["build"]) if record else None
    return (record["manifest"], binary) if record and binary else None


def write_call(key: str, manifest: dict[str, Any], build: str) -> None:
    _CALLS.write(key, {"manifest": manifest, "build": build})
