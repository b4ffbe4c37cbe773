"""Decides what a call inside a kernel really calls: a rewritten function, a stand-in for a builtin, or itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from cute_ir.ir.core import Value
from cute_ir.source import is_user_module

from .rewrite import RUNTIME, rewritten_code
from .source import find_definition
from .sourceless import with_resolved_calls

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_GENERATOR_FLAGS = 0x20 | 0x80 | 0x200  # generators and coroutines cannot be traced twice, so they run as they are
_runtime = CellType()
_stand_ins: dict[int, Callable[..., Any]] = {}
_rewritten: dict[int, tuple[CodeType, CodeType | None]] = {}  # by id: equal code can come from different files


def stands_in_for(*originals: Callable[..., Any]) -> Callable[[FunctionT], FunctionT]:
    """Kernels that call one of `originals` call the decorated function instead."""

    def register(function: FunctionT) -> FunctionT:
        _stand_ins.update(dict.fromkeys(map(id, originals), function))
        return function

    return register


def _is_traced(function: FunctionType) -> bool:
    """User code is rewritten, and so is a library module that sets `__traced__`."""
    return is_user_module(function.__globals__.get("__name__", "")) or "__traced__" in function.__globals__


def set_runtime(module: ModuleType) -> None:
    """Gives rewritten functions the names that they call."""
    _runtime.cell_contents = module


def _rewrite(function: FunctionType) -> FunctionType:
    original = function.__code__
    if RUNTIME in original.co_freevars or original.co_flags & _GENERATOR_FLAGS or not _is_traced(function):
        return function
    module = function.__globals__.get("__name__", "")
    if id(original) not in _rewritten:
        definition = find_definition(function)
        _rewritten[id(original)] = original, rewritten_code(definition, original, module) if definition else None
    code = _rewritten[id(original)][1]
    if code is None:
        return with_resolved_calls(function, callee) if is_user_module(module) else function
    cells = {RUNTIME: _runtime, **dict(zip(original.co_freevars, function.__closure__ or (), strict=True))}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = object.__new__(cls)
    _rewrite(cls.__init__)(instance, *args, **kwargs)
    return instance


def callee(function: Any) -> Any:
    if id(function) in _stand_ins:
        return _stand_ins[id(function)]
    if isinstance(function, FunctionType):
        return _rewrite(function)
    if isinstance(function, MethodType):
        return MethodType(callee(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, type):
        cls: Any = function
        ordinary = type(cls).__call__ is type.__call__ and cls.__new__ is object.__new__ and not issubclass(cls, Value)
        return functools.partial(_construct, cls) if ordinary and isinstance(cls.__init__, FunctionType) else cls
    call = getattr(type(function), "__call__", None)  # noqa: B004  (the method itself is wanted)
    return MethodType(_rewrite(call), function) if isinstance(call, FunctionType) else function
