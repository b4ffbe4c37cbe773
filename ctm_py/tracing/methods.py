"""Operators, subscripts and properties of the user's classes. Python calls them unasked, so they are rewritten here."""

from __future__ import annotations

import collections
import enum
import functools
import operator
from collections.abc import Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from cute_ir.ir.core import refuse
from cute_ir.source import is_user_module
from cute_ir.types.dtypes import NUMBERS, Scalar

from . import chosen, limits
from .calls import callee
from .formatting import percent, percent_of_bytes
from .kinds import witness_for
from .ranges import Range
from .records import records
from .refusals import note_unless_pythons
from .state import can_change
from .trace import current_trace

MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_DIVISIONS = {"truediv", "floordiv", "mod"}


@functools.cache
def _is_users(cls: Any) -> bool:
    return is_user_module(str(cls.__module__))


def _member(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def special_method(value: Any, name: str) -> Any:
    """The rewritten `__name__` of a user's object, or None."""
    method = _member(type(value), f"__{name}__") if _is_users(value.__class__) else None
    return callee(method) if isinstance(method, FunctionType) else None


def _may_be_zero(divisor: Any) -> bool:
    if not isinstance(divisor, Scalar) or divisor.constant is not None:
        return False
    return divisor.is_float or divisor.low <= 0 <= divisor.high


def operate(name: str, first: Any, *rest: Any) -> Any:
    """`operator.__name__`."""
    method, operands = special_method(first, name), (first, *rest)
    if name.startswith("i") and rest and not hasattr(type(first), f"__{name}__"):
        return operate(name[1:], *operands)
    if name == "mod" and isinstance(first, str) and not method:
        return percent(first, *rest)
    if name == "mod" and isinstance(first, bytes | bytearray) and not method:
        return percent_of_bytes(first, *rest)
    if name == "iadd" and isinstance(first, list) and not method and isinstance(rest[0], Iterator) and records():
        current_trace().hand_over(rest[0])
        rest = (limits.bounded(rest[0]),)
    if name.startswith("i") and witness_for(first.__class__) and records():
        current_trace().hand_over(first)
    if rest:
        if isinstance(first, NUMBERS):
            method, operands = special_method(rest[0], MIRRORED.get(name, f"r{name}")), (rest[0], first)
        elif type(rest[0]) is not type(first) and isinstance(rest[0], type(first)):
            method = None  # Python may give the subclass the first turn
    result = method(*operands) if method else NotImplemented
    if result is not NotImplemented:
        return result
    function, operands = getattr(operator, f"__{name}__"), (first, *rest)
    try:
        result = function(*operands)
    except TypeError as error:
        note_unless_pythons(error, function, operands)
        raise
    if not isinstance(result, Scalar):
        return result
    if name in _DIVISIONS and _may_be_zero(rest[0]):
        current_trace().raises_only_in_python(ZeroDivisionError)
    return chosen.operated(name, result, operands)


def _target(receiver: _Receiver) -> Any:
    return object.__getattribute__(receiver, "target")


def _is_unwatched(value: Any) -> bool:
    """Whether snapshots pass over its attributes."""
    return not can_change(value.__name__) if isinstance(value, ModuleType) else isinstance(value, enum.Enum)


def _is_kept_in_c(value: Any, name: str) -> bool:
    """Whether the attribute is in none of the slots that snapshots see, as `__class__` and `__defaults__` are."""
    member = _member(type(value), name)
    is_native = type(member) in (GetSetDescriptorType, MemberDescriptorType) and name != "__dict__"
    return is_native and "__slots__" not in vars(member.__objclass__) and not witness_for(value.__class__)


def _to_change(receiver: _Receiver, attribute: str = "") -> Any:
    target = _target(receiver)
    if records():
        if (_is_unwatched(target) or _is_kept_in_c(target, attribute)) and current_trace().is_conditional():
            refuse(
                f"under this run-time control flow, a {type(target).__name__} changes, and a kernel cannot carry that",
                "Keep the value in a variable, or in an object of your own.",
            )
        if witness_for(target.__class__):
            current_trace().hand_over(target)
    return target


class _Receiver:
    """Stands for the object before a `.` or a `[`."""

    def __getattribute__(self, name: str) -> Any:
        target = _target(self)
        if isinstance(target, Scalar):
            return chosen.attribute(target, name)
        member = _member(type(target), name)
        found = callee(member.fget)(target) if type(member) is property and member.fget else getattr(target, name)
        if _is_unwatched(target) and records():
            current_trace().adopt(found)
        return found

    def __delattr__(self, name: str) -> None:
        delattr(_to_change(self, name), name)

    def __delitem__(self, key: Any) -> None:
        target = _to_change(self)
        (special_method(target, "delitem") or operator.delitem)(target, key)

    def __setattr__(self, name: str, value: Any) -> None:
        target = _to_change(self, name)
        member = _member(type(target), name)
        if type(member) is property and member.fset and not special_method(target, "setattr"):
            callee(member.fset)(target, value)
        else:
            setattr(target, name, value)

    def __getitem__(self, key: Any) -> Any:
        target = _target(self)
        if type(target) is range and isinstance(key, Scalar):
            target = Range(target.start, target.stop, target.step)
        return (special_method(target, "getitem") or operator.getitem)(target, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        target = _to_change(self)
        (special_method(target, "setitem") or operator.setitem)(target, key, value)


@functools.cache
def _needs_receiver(cls: Any) -> bool:
    return _is_users(cls) or cls in (range, FunctionType, collections.defaultdict) or witness_for(cls) is not None


def receiver(value: Any) -> Any:
    if isinstance(value, ModuleType):
        if value.__name__.startswith(("cute_", "ctm_py")):
            return value
    elif not (chosen.lost_classes(value) if isinstance(value, Scalar) else _needs_receiver(value.__class__)):
        return value
    stand_in = _Receiver()
    object.__setattr__(stand_in, "target", value)
    return stand_in
