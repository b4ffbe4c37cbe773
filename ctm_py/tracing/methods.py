"""Operators, subscripts and properties of the user's classes. Python calls them unasked, so they are rewritten here."""

from __future__ import annotations

import functools
import operator
from types import FunctionType
from typing import Any

from cute_ir.dtypes import NUMBERS
from cute_ir.source import is_user_module

from .calls import callee

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


@functools.cache
def _is_users(cls: Any) -> bool:
    return is_user_module(str(cls.__module__))


def _member(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def special_method(value: Any, name: str) -> Any:
    """The rewritten `__name__` of a user's object, or None."""
    method = _member(type(value), f"__{name}__") if _is_users(value.__class__) else None
    return callee(method) if isinstance(method, FunctionType) else None


def operate(name: str, first: Any, *rest: Any) -> Any:
    """`operator.__name__`."""
    method, operands = special_method(first, name), (first, *rest)
    if name.startswith("i") and rest and not hasattr(type(first), f"__{name}__"):
        return operate(name[1:], *operands)
    if rest:
        if isinstance(first, NUMBERS):
            method, operands = special_method(rest[0], _MIRRORED.get(name, f"r{name}")), (rest[0], first)
        elif type(rest[0]) is not type(first) and isinstance(rest[0], type(first)):
            method = None  # Python may give the subclass the first turn
    result = method(*operands) if method else NotImplemented
    return getattr(operator, f"__{name}__")(first, *rest) if result is NotImplemented else result


def _target(receiver: _Receiver) -> Any:
    return object.__getattribute__(receiver, "target")


class _Receiver:
    """Stands for the object before a `.` or a `[`."""

    def __getattribute__(self, name: str) -> Any:
        target = _target(self)
        member = _member(type(target), name)
        return callee(member.fget)(target) if type(member) is property and member.fget else getattr(target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        target = _target(self)
        member = _member(type(target), name)
        if type(member) is property and member.fset and not special_method(target, "setattr"):
            callee(member.fset)(target, value)
        else:
            setattr(target, name, value)

    def __getitem__(self, key: Any) -> Any:
        target = _target(self)
        return (special_method(target, "getitem") or operator.getitem)(target, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        target = _target(self)
        (special_method(target, "setitem") or operator.setitem)(target, key, value)


def receiver(value: Any) -> Any:
    if not _is_users(value.__class__):
        return value
    stand_in = _Receiver()
    object.__setattr__(stand_in, "target", value)
    return stand_in
