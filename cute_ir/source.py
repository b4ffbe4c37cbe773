"""The line of the user's source that an op came from."""

from __future__ import annotations

import functools
import linecache
import re
import sys
from types import FrameType
from typing import NamedTuple

_LIBRARY = {"cute_layout", "cute_ir", "cute_backends", "cute_sim", "ctm_py", "cute_py"}
_INSTALLED = {"numpy", "ml_dtypes", "sympy", "torch", "jax", "cupy", "rich", "pytest", "_pytest", "hypothesis"}


class SourceLine(NamedTuple):
    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def assigned_name(self) -> str | None:
        """`tile`, for the line `tile = ...`."""
        match = re.match(r"([\w.]+)\s*(:[^=]+)?=[^=]", self.text)
        return match[1] if match else None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@functools.cache
def is_user_module(module: str) -> bool:
    """Whether errors should point into this module. Library kernels count: they are written as users' are."""
    package = module.partition(".")[0]
    if package in _LIBRARY:
        return module.startswith("cute_py.kernels")
    return package not in sys.stdlib_module_names and package not in _INSTALLED


def current_source() -> SourceLine | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_module(frame.f_globals.get("__name__", "")):
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
