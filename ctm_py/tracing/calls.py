"""Decides what a call inside a kernel really calls: a rewritten function, a stand-in for a builtin, or itself."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

from cute_ir.ir.core import Value
from cute_ir.source import is_user_module

from .records import records
from .rewrite import RUNTIME, rewritten_code
from .source import find_definition
from .sourceless import with_resolved_calls

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_runtime = CellType()
_stand_ins: dict[int, Callable[..., Any]] = {}
_rewritten: dict[int, tuple[CodeType, CodeType | None]] = {}  # by id: equal code can come from different files


def stands_in_for(*originals: Callable[..., Any]) -> Callable[[FunctionT], FunctionT]:
    """Kernels that call one of `originals` call the decorated function instead."""

    def register(function: FunctionT) -> FunctionT:
        _stand_ins.update(dict.fromkeys(map(id, originals), function))
        return function

    return register


def _traced_function(function: FunctionType) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (_rewrite(function) if records() else function)(*args, **kwargs)

    return call


_TRACED_CODE = _traced_function(cast(FunctionType, lambda: None)).__code__


def undecorated(function: FunctionType) -> FunctionType:
    """The function that `traced` made this one of, or else itself."""
    return cast(FunctionType, vars(function)["__wrapped__"]) if function.__code__ is _TRACED_CODE else function


def _traced_member(member: object) -> object:
    if isinstance(member, staticmethod | classmethod):
        return type(member)(traced(member.__func__)) if isinstance(member.__func__, FunctionType) else member
    if type(member) is property:
        getter, setter, deleter = (cast(Any, _traced_member(f)) for f in (member.fget, member.fset, member.fdel))
        return property(getter, setter, deleter, member.__doc__)
    is_written = isinstance(member, FunctionType) and member.__code__.co_filename != "<string>"  # not by `dataclass`
    return _traced_function(undecorated(cast(FunctionType, member))) if is_written else member


def traced(definition: FunctionT) -> FunctionT:
    """Lets a function, or every method of a class, branch on run-time values whoever calls it.

    Your own code needs it only where the caller is not traced: `sorted`, a dataclass's `__init__`, a function with no
    source. Outside a kernel it changes nothing.
    """
    if isinstance(definition, type):
        for name, member in list(vars(definition).items()):
            if (made := _traced_member(member)) is not member:
                setattr(definition, name, made)
        return definition
    if not isinstance(definition, FunctionType):
        raise TypeError(f"ctm.traced takes a function or a class, not {definition!r}. Put it below other decorators.")
    return cast(FunctionT, _traced_function(undecorated(definition)))


def set_runtime(module: ModuleType) -> None:
    """Gives rewritten functions the names that they call."""
    _runtime.cell_contents = module


def _rewrite(function: FunctionType) -> Callable[..., Any]:
    original = function.__code__
    yields = original.co_flags & inspect.CO_GENERATOR
    if RUNTIME in original.co_freevars or original.co_flags & _ASYNC or (yields and original.co_name == "<lambda>"):
        return function
    module = function.__globals__.get("__name__", "")
    if id(original) not in _rewritten:
        definition = find_definition(function)
        _rewritten[id(original)] = original, rewritten_code(definition, original, module) if definition else None
    code = _rewritten[id(original)][1]
    if code is None:
        return with_resolved_calls(function, callee) if is_user_module(module) and not yields else function
    cells = {RUNTIME: _runtime, **dict(zip(original.co_freevars, function.__closure__ or (), strict=True))}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return _runtime.cell_contents.generator_function(result) if yields else result


def _resolved(function: FunctionType) -> Callable[..., Any]:
    """The user's functions are rewritten, and those of a library that are `traced`."""
    if function.__code__ is _TRACED_CODE:
        return _rewrite(undecorated(function))
    return _rewrite(function) if is_user_module(function.__globals__.get("__name__", "")) else function


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = object.__new__(cls)
    _resolved(cls.__init__)(instance, *args, **kwargs)
    return instance


def callee(function: Any) -> Any:
    if id(function) in _stand_ins:
        return _stand_ins[id(function)]
    if isinstance(function, FunctionType):
        return _resolved(function)
    if isinstance(function, MethodType):
        return MethodType(callee(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, type):
        cls: Any = function
        ordinary = type(cls).__call__ is type.__call__ and cls.__new__ is object.__new__ and not issubclass(cls, Value)
        return functools.partial(_construct, cls) if ordinary and isinstance(cls.__init__, FunctionType) else cls
    call = getattr(type(function), "__call__", None)  # noqa: B004  (the method itself is wanted)
    return MethodType(_resolved(call), function) if isinstance(call, FunctionType) else function
