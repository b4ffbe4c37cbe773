"""Calls from the user's code into code that is not traced: builtins, the standard library, NumPy, torch, extensions.

Snapshots see what such a call does to the objects that they can look into. This module answers for the rest: sealed
objects, the world outside, caches, text of run-time values, and iterables that never end.
"""

from __future__ import annotations

import decimal
import functools
import inspect
import logging
import operator
import pathlib
import sys
import warnings
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, FrameType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from cute_ir.ir.core import refuse
from cute_ir.source import is_user_module
from cute_ir.types.runtime_text import is_runtime_text, plain_text, refuse_reading, sealed

from . import limits
from .advice import refuse_framework_call
from .calls import callee
from .comparisons import searched
from .formatting import showing_values
from .inspection import INSPECTORS
from .records import records
from .refusals import note_unless_pythons
from .snapshots import Snapshot
from .trace import Trace, current_trace

# A function of one of these modules changes nothing but its arguments, or a random generator that is watched.
_PURE_MODULES = frozenset(
    """builtins abc array ast base64 binascii bisect calendar cmath codecs collections colorsys contextlib contextvars
    copy dataclasses datetime decimal enum fnmatch fractions functools genericpath hashlib heapq inspect itertools json
    keyword math ml_dtypes ntpath numbers numpy operator pickle platform posixpath pprint re reprlib statistics string
    struct sympy textwrap torch jax traceback types typing unicodedata weakref zlib pytest""".split()
)
_PURE_FUNCTIONS = frozenset(
    """getenv getcwd getpid fspath cpu_count listdir stat getsizeof getrecursionlimit intern exc_info import_module
    get_ident current_thread getLogger which find_spec time time_ns perf_counter perf_counter_ns monotonic
    process_time""".split()
)
_SETTERS = ("set", "save", "use_", "manual_seed", "seed", "input")  # the exceptions in NumPy, torch and the like
_PATH_READERS = ("read_", "is_", "exists", "stat", "glob", "rglob", "iterdir", "resolve", "absolute", "expanduser")
_ONLY_LOOK = {"len", "repr", "str", "format", "callable", "issubclass", "list.append", "dict.get"}
_CONSUMERS = frozenset(
    """list tuple set frozenset dict sum sorted bytes bytearray deque Counter OrderedDict prod fsum fromiter array join
    extend update union fromkeys product permutations combinations nlargest nsmallest mean fmean""".split()
)
_SKIPPERS = {"filterfalse", "dropwhile", "compress", "islice"}  # one `next` of these may never end
_CARRY_TEXT = frozenset(
    """str repr ascii format str.format str.format_map str.join dict SimpleNamespace partial next copy deepcopy replace
    list.append list.insert deque.append dict.get dict.setdefault dict.update""".split()
)
# These look at their caller's frame, so nothing may stand between.
_LIST_VARIABLES = set(map(id, (locals, vars, dir)))
_UNCHECKED = _LIST_VARIABLES | set(
    map(id, (super, globals, eval, exec, breakpoint, sys._getframe, inspect.currentframe))
)
_LOGGING = ("debug", "info", "warning", "error", "critical", "exception", "log")
_CACHED = type(functools.cache(len))


def _parts(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """The function that a call ends in, and the objects that are bound to it."""
    if isinstance(function, functools.partial):
        inner, bound = _parts(function.func)
        return inner, (*bound, *function.args, *function.keywords.values())
    if isinstance(function, MethodType):
        inner, bound = _parts(function.__func__)
        return inner, (*bound, function.__self__)
    if isinstance(function, BuiltinMethodType | MethodWrapperType) and not isinstance(function.__self__, ModuleType):
        return function, (function.__self__,) * (function.__self__ is not None)
    return function, ()


def _module(function: Any) -> str:
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__", ""))
    owner = getattr(function, "__objclass__", None) or type(getattr(function, "__self__", function))
    return str(getattr(function, "__module__", None) or owner.__module__)


def checked_callee(function: Any) -> Any:
    """`callee`, for the user's own code."""
    target = callee(function)
    if records() is None or not callable(function):
        return target
    if id(function) in _LIST_VARIABLES and (unset := _set_on_some_paths(sys._getframe(1))):
        return functools.partial(_of_an_object_only, function, min(unset))
    if id(function) in _UNCHECKED:
        return target
    if id(function) in INSPECTORS:
        return INSPECTORS[id(function)]
    if type(function) is functools.partial and id(function.func) in INSPECTORS:
        return functools.partial(INSPECTORS[id(function.func)], *function.args, **function.keywords)
    inner = _parts(target)[0]
    module = _module(inner)
    if module.startswith(("cute_", "ctm_py")) or module == "pdb":
        return target
    if isinstance(inner, FunctionType | type) and is_user_module(module) and not inspect.isgeneratorfunction(inner):
        limits.spend(limits.CALLS)
        return target
    return functools.partial(_call, target)


def _set_on_some_paths(frame: FrameType) -> set[str]:
    return current_trace().dropped.keys() & set(frame.f_code.co_cellvars) - frame.f_locals.keys()


def _of_an_object_only(function: Any, unset: str, *args: Any) -> Any:
    if not args:
        refuse(f"`{unset}` is set on some paths only, so `{function.__name__}` cannot tell", "Set it beforehand.")
    return function(*args)


def _is_known_harmless(function: Any, name: str, bound: tuple[Any, ...], args: tuple[Any, ...], mode: Any) -> bool:
    """Whether all that it can change is in the objects that it is given."""
    if function is open or (bound and isinstance(bound[0], pathlib.Path) and name == "open"):
        return set(args[function is open] if len(args) > (function is open) else mode) <= set("rbt")
    if bound and isinstance(bound[0], pathlib.Path):
        return hasattr(pathlib.PurePath, name) or name.startswith(_PATH_READERS)
    module = _module(function)
    if bound or isinstance(function, type) or hasattr(function, "__objclass__") or not inspect.isroutine(function):
        return True
    if isinstance(function, FunctionType) and is_user_module(module):  # a generator function
        return True
    is_setter = name.startswith(_SETTERS) and not name.startswith(("setitem", "setdiff", "setxor"))
    return name in _PURE_FUNCTIONS or (module.partition(".")[0].lstrip("_") in _PURE_MODULES and not is_setter)


def _watch_effects(trace: Trace, function: Any, name: str, operands: tuple[Any, ...]) -> None:
    module = _module(function)
    if module.partition(".")[0] == "torch":
        trace.adopt(sys.modules["torch"].default_generator)
    elif module == "numpy.random":
        trace.adopt(sys.modules["numpy.random.mtrand"]._rand)
    elif function is decimal.getcontext:
        trace.adopt(function())
    if name not in _ONLY_LOOK:
        for operand in (function, *operands):
            trace.hand_over(operand)


def _call_cached(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What it remembers on one path it remembers on all. That is harmless if its result is all that it gives."""
    before = Snapshot([function.__wrapped__, args, kwargs])
    result = function(*args, **kwargs)
    if any(before.differences([Snapshot((), before)])):
        refuse(
            f"under this run-time control flow, the cached `{function.__name__}` changes Python state",
            "Whether it runs again would depend on the path. Call it beforehand, or drop the cache.",
        )
    trace.filled_caches.append(function)
    trace.adopt(result)
    return result


def _call(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    trace, (function, bound) = current_trace(), _parts(target)
    name = str(getattr(function, "__name__", ""))
    full_name, operands = getattr(function, "__qualname__", name), (*bound, *args, *kwargs.values())
    if function is warnings.warn or (_module(function) == logging.__name__ and name in _LOGGING):
        messages = (plain_text(arg) if isinstance(arg, str) else arg for arg in args)
        levels = {} if function is warnings.warn and len(args) > 2 else {"stacklevel": kwargs.get("stacklevel", 1) + 1}
        return target(*messages, **kwargs | levels)
    is_error = isinstance(function, type) and issubclass(function, BaseException)
    if any(map(is_runtime_text, operands)) and full_name not in _CARRY_TEXT and not is_error:
        refuse_reading()
    is_conditional = trace.is_conditional()
    if name in ("cache_info", "cache_clear") and bound and isinstance(bound[0], _CACHED):
        if bound[0] in trace.filled_caches if name == "cache_info" else is_conditional:
            refuse("what this cache holds would depend on the path", "Use it outside run-time control flow only.")
    if is_conditional:
        if isinstance(function, _CACHED):
            return _call_cached(trace, function, (*bound, *args), kwargs)
        if not _is_known_harmless(function, name, bound, args, kwargs.get("mode", "r")):
            refuse(
                f"under this run-time control flow, `{name}` would run once for all paths, and it may have effects",
                "Call it beforehand, and use its result here.",
            )
        _watch_effects(trace, function, full_name, operands)
    if name in ("count", "index", "remove") and (answer := searched(name, *bound, *args)) is not NotImplemented:
        return answer
    if name in _CONSUMERS:
        args = tuple(
            arg if hasattr(arg, "keys") or isinstance(arg, tuple | list) else limits.bounded(arg) for arg in args
        )
    elif name in _SKIPPERS:
        args = tuple(limits.bounded(arg) if isinstance(arg, Iterator) else arg for arg in args)
    try:
        with showing_values():
            result = target(*args, **kwargs)
    except Exception as error:
        refuse_framework_call(error, _module(function), name, operands)
        note_unless_pythons(error, functools.partial(target, **kwargs), args)
        raise
    if (
        type(result) is str
        and is_runtime_text(result)
        and _module(function) not in ("builtins", operator.add.__module__)
    ):
        refuse_reading()  # it may have laid the text out by the lengths of its parts
    return sealed(result)


def consumed(iterable: Any) -> Any:
    """An iterable that Python itself is about to loop over."""
    if records() is None:
        return iterable
    current_trace().hand_over(iterable)
    return limits.bounded(iterable)


def imported(*things: Any) -> None:
    for thing in things if records() else ():
        current_trace().adopt(thing)
