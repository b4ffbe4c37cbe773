"""Reads a function's code and defaults through Python's C API, as an extension would.

As attributes, each calls the process's audit hooks. torch.compile brings one in, which would add a sixth to a replay.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from .machine_code import builtin_maker

PARTS = "__code__", "__defaults__"

_SOURCE = """
@name = private constant [6 x i8] c"parts\\00"
@method = constant { ptr, ptr, i32, ptr } { ptr @name, ptr @parts, i32 8, ptr null }  ; with METH_O

declare ptr @PyFunction_GetCode(ptr)
declare ptr @PyFunction_GetDefaults(ptr)
declare ptr @PyTuple_Pack(i64, ...)
@_Py_NoneStruct = external global i8

define private ptr @parts(ptr %self, ptr %function) {
  %code = call ptr @PyFunction_GetCode(ptr %function)
  %is_other = icmp eq ptr %code, null
  br i1 %is_other, label %refused, label %read
read:
  %held = call ptr @PyFunction_GetDefaults(ptr %function)
  %has_none = icmp eq ptr %held, null
  %defaults = select i1 %has_none, ptr @_Py_NoneStruct, ptr %held
  %both = call ptr (i64, ...) @PyTuple_Pack(i64 2, ptr %code, ptr %defaults)
  ret ptr %both
refused:
  ret ptr null
}
"""


@functools.cache
def parts_reader() -> Callable[[FunctionType], tuple[CodeType, tuple[Any, ...] | None]]:
    make = builtin_maker(_SOURCE)
    return make(None) if make else operator.attrgetter(*PARTS)
