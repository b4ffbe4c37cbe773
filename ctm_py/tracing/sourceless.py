"""Functions with no source text, as in a bare REPL. They cannot branch at run time, but what they call still can.

Such a function runs as it is, with globals that hand it each callee's stand-in or rewritten form. A method
call cannot be intercepted that way, so a method branches only if it is `traced`.
"""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

from .source import nested_code

Resolve: TypeAlias = Callable[[Any], Any]


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> tuple[set[str], set[str]] | None:
    """The globals that are only called, and those that are only asked for attributes. None if it sets a global."""
    uses: dict[str, set[str]] = {}
    for part in nested_code(code):
        for load, after in itertools.pairwise(dis.get_instructions(part)):
            if load.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                return None
            if load.opname == "LOAD_GLOBAL":
                called = "call" if (load.arg or 0) & 1 else "value"  # the low bit prepares the stack for a call
                uses.setdefault(load.argval, set()).add(
                    "member" if after.opname in ("LOAD_ATTR", "LOAD_METHOD") else called
                )
    called_only, asked_only = ({name for name, seen in uses.items() if seen == {use}} for use in ("call", "member"))
    return called_only, asked_only


class _Module:
    def __init__(self, module: ModuleType, resolve: Resolve) -> None:
        self.__wrapped = module, resolve

    def __getattr__(self, name: str) -> Any:
        module, resolve = self.__wrapped
        member = getattr(module, name)
        if isinstance(member, ModuleType):
            return _Module(member, resolve)
        return member if isinstance(member, type) else resolve(member)


class _Globals(dict[str, Any]):
    def __init__(self, function: FunctionType, called: set[str], asked: set[str], resolve: Resolve) -> None:
        self.real, self.called, self.asked, self.resolve = function.__globals__, called, asked, resolve
        super().__init__(__name__=self.real.get("__name__", ""), __builtins__=builtins, __resolves_calls__=True)

    def __missing__(self, name: str) -> Any:
        value = self.real[name] if name in self.real else vars(builtins)[name]
        if name in self.asked and isinstance(value, ModuleType):
            return _Module(value, self.resolve)
        return self.resolve(value) if name in self.called else value


def with_resolved_calls(function: FunctionType, resolve: Resolve) -> FunctionType:
    uses = _uses(function.__code__)
    if uses is None or "__resolves_calls__" in function.__globals__ or not function.__code__.co_names:
        return function
    namespace = _Globals(function, *uses, resolve)
    result = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
