"""Builds on disk, found without tracing: by all that the kernel captures, the arguments, the library and the tools."""

from __future__ import annotations

import base64
import dataclasses
import functools
import importlib.util
import os
import sys
from collections.abc import Hashable
from typing import Any

import ml_dtypes
import numpy as np

from cute_ir import Binary, toolchain

from .digests import exact_digest
from .manifest import Manifest
from .store import Store

_BUILDS = Store("builds", version=1)
_OUR_PACKAGES = ("cute_layout", "cute_ir", "cute_backends", "ctm_py", "cute_py")
_COMPILERS = {
    "llvm": "llvmlite",
    "cutlass-mlir": "cutlass",
}  # another backend's version is not known, so it is not cached


def _stamp(path: str | None) -> Any:
    return path and (path, os.stat(path).st_size, os.stat(path).st_mtime_ns)


def _origin(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return spec.origin if spec else None


def _library_stamps() -> list[Any]:
    folders = [os.path.dirname(origin) for origin in map(_origin, _OUR_PACKAGES) if origin]
    walked = ((parent, names) for folder in folders for parent, _, names in os.walk(folder))
    return sorted(
        _stamp(os.path.join(parent, name)) for parent, names in walked for name in names if name.endswith(".py")
    )


# Taken at import, since a file edited later is not the one that this process runs.
_LIBRARY = exact_digest((_library_stamps(), sys.version, np.__version__, ml_dtypes.__version__))


@functools.cache
def _tools(backend: str) -> Any:
    return _stamp(_origin(_COMPILERS[backend])), _stamp(toolchain.find_tool("ptxas"))


def build_key(backend: str, kernel_key: Hashable) -> str | None:
    """None if this build cannot be shared between processes."""
    return exact_digest((_LIBRARY, _tools(backend), kernel_key)) if backend in _COMPILERS else None


def read_build(key: str) -> tuple[Manifest, Binary] | None:
    record = _BUILDS.read(key)
    if record is None:
        return None
    manifest, fields = Manifest.from_json(record["manifest"]), record["binary"]
    cubin = fields["cubin"] and base64.b64decode(fields["cubin"])
    return manifest, Binary(
        **{**fields, "cubin": cubin, "resources": manifest.resources, "warnings": tuple(fields["warnings"])}
    )


def write_build(key: str, manifest: Manifest, binary: Binary) -> None:
    cubin = binary.cubin and base64.b64encode(binary.cubin).decode()
    _BUILDS.write(key, {"manifest": manifest.to_json(), "binary": {**dataclasses.asdict(binary), "cubin": cubin}})
