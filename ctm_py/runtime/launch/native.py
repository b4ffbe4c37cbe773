"""A launch as a builtin function of Python. Through ctypes or the bindings it keeps the host a microsecond longer.

One piece of machine code serves all kernels. In Python it would be:

    def enqueue(stream, *values):                 # the parameters, then the grid
        converted = [convert(kind, value) for kind, value in zip(plan.kinds, (stream, *values), strict=True)]
        cuLaunchKernelEx(plan.config with the stream and the grid, plan.function, pointers to the parameters)

Whatever goes wrong, it has launched nothing, and hands its arguments to a fallback, which retries or names the cause.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence

from .machine_code import builtin_maker

Enqueue = Callable[..., None]

_INTEGER, _FLOAT, _DOUBLE, _BYTES = range(4)
_CONFIG_BYTES = 56

_SOURCE = f"""
%Config = type {{ [3 x i32], [3 x i32], i32, i64, ptr, i32 }}  ; CUlaunchConfig: grid, block, shared, stream, attributes
%Kind = type {{ i64, i64, i64 }}                               ; a conversion, and the bounds of the integer or length
%Plan = type {{ ptr, ptr, i64, %Config, [0 x %Kind] }}         ; cuLaunchKernelEx, the kernel, the number of arguments

@name = private constant [8 x i8] c"enqueue\\00"
@method = constant {{ ptr, ptr, i32, ptr }} {{ ptr @name, ptr @enqueue, i32 128, ptr null }}  ; with METH_FASTCALL

declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyBytes_Size(ptr)
declare i64 @PyLong_AsSsize_t(ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyErr_Occurred()
declare void @PyErr_Clear()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare void @Py_IncRef(ptr)
@_Py_NoneStruct = external global i8

define private i1 @is_within(ptr %kind, i64 %number) {{
  %fields = load %Kind, ptr %kind
  %low = extractvalue %Kind %fields, 1
  %high = extractvalue %Kind %fields, 2
  %above = icmp sge i64 %number, %low
  %below = icmp sle i64 %number, %high
  %within = and i1 %above, %below
  ret i1 %within
}}

; Where the value's bytes are, or null. The machine is little-endian, so a narrow integer is at the start of its word.
define private ptr @convert(ptr %kind, ptr %value, ptr %word) {{
  %conversion = load i64, ptr %kind
  switch i64 %conversion, label %real [ i64 {_INTEGER}, label %integer  i64 {_BYTES}, label %bytes ]
integer:
  %number = call i64 @PyLong_AsSsize_t(ptr %value)
  store i64 %number, ptr %word
  %fits = call i1 @is_within(ptr %kind, i64 %number)
  br i1 %fits, label %stored, label %refused
bytes:
  %length = call i64 @PyBytes_Size(ptr %value)
  %is_whole = call i1 @is_within(ptr %kind, i64 %length)
  br i1 %is_whole, label %in_place, label %refused
in_place:
  %contents = call ptr @PyBytes_AsString(ptr %value)
  ret ptr %contents
real:
  %wide = call double @PyFloat_AsDouble(ptr %value)
  store double %wide, ptr %word
  %is_double = icmp eq i64 %conversion, {_DOUBLE}
  br i1 %is_double, label %stored, label %narrowed
narrowed:
  %narrow = fptrunc double %wide to float
  store float %narrow, ptr %word
  br label %stored
stored:
  %error = call ptr @PyErr_Occurred()
  %is_fine = icmp eq ptr %error, null
  %place = select i1 %is_fine, ptr %word, ptr null
  ret ptr %place
refused:
  ret ptr null
}}

; `self` opens with the plan, as bytes, and the fallback.
define private ptr @enqueue(ptr %self, ptr %arguments, i64 %count) {{
start:
  %config = alloca %Config
  %packed = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %plan = call ptr @PyBytes_AsString(ptr %packed)
  %head = load %Plan, ptr %plan
  %wanted = extractvalue %Plan %head, 2
  %has_all = icmp eq i64 %count, %wanted
  br i1 %has_all, label %reserve, label %fall_back
reserve:
  %words = alloca i64, i64 %count
  %places = alloca ptr, i64 %count
  br label %each
each:
  %index = phi i64 [ 0, %reserve ], [ %next, %advance ]
  %kind = getelementptr %Plan, ptr %plan, i64 0, i32 4, i64 %index
  %argument = getelementptr ptr, ptr %arguments, i64 %index
  %value = load ptr, ptr %argument
  %word = getelementptr i64, ptr %words, i64 %index
  %place = call ptr @convert(ptr %kind, ptr %value, ptr %word)
  %is_refused = icmp eq ptr %place, null
  br i1 %is_refused, label %fall_back, label %advance
advance:
  %entry = getelementptr ptr, ptr %places, i64 %index
  store ptr %place, ptr %entry
  %next = add i64 %index, 1
  %is_last = icmp eq i64 %next, %count
  br i1 %is_last, label %launch, label %each
launch:
  %stream = load i64, ptr %words
  %last_three = getelementptr i64, ptr %word, i64 -2
  %wide_grid = load <3 x i64>, ptr %last_three, align 8
  %grid = trunc <3 x i64> %wide_grid to <3 x i32>
  %fixed = extractvalue %Plan %head, 3
  %on_stream = insertvalue %Config %fixed, i64 %stream, 3
  store %Config %on_stream, ptr %config
  store <3 x i32> %grid, ptr %config, align 4
  %parameters = getelementptr ptr, ptr %places, i64 1
  %driver = extractvalue %Plan %head, 0
  %function = extractvalue %Plan %head, 1
  %thread = call ptr @PyEval_SaveThread()  ; the driver waits when its queue is full
  %status = call i32 %driver(ptr %config, ptr %function, ptr %parameters, ptr null)
  call void @PyEval_RestoreThread(ptr %thread)
  %is_launched = icmp eq i32 %status, 0
  br i1 %is_launched, label %done, label %fall_back
done:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
fall_back:
  call void @PyErr_Clear()
  %fallback = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %result = call ptr @PyObject_Vectorcall(ptr %fallback, ptr %arguments, i64 %count, ptr null)
  ret ptr %result
}}
"""


def _kind(code: str) -> bytes:
    size = struct.calcsize(code)
    if code in ("f", "d"):
        return struct.pack("3q", _FLOAT if code == "f" else _DOUBLE, 0, 0)
    if code.endswith("s"):
        return struct.pack("3q", _BYTES, size, size)
    low = -1 << 8 * size - 1 if code.islower() else 0
    return struct.pack("3q", _INTEGER, low, min(low + (1 << 8 * size), 1 << 63) - 1)


def enqueuer(
    launch: int, function: int, config: int, owner: object, codes: Sequence[str], fallback: Enqueue
) -> Enqueue:
    """What does as `fallback(stream, *parameters, *grid)` does, given each parameter's code in `struct`.

    `launch` is the address of cuLaunchKernelEx. `config` is that of a CUlaunchConfig, whose attributes `owner` holds.
    """
    if (make := builtin_maker(_SOURCE)) is None:
        return fallback
    kinds = [*map(_kind, ("Q", *codes, "I", "I", "I"))]
    head = struct.pack("PPq", launch, function, len(kinds)) + ctypes.string_at(config, _CONFIG_BYTES)
    return make((head + b"".join(kinds), fallback, owner))
