"""Numbers that stand for one of several, depending on the path.

The kernel carries only the number. Where Python could also see a class, as in `Mode.A if x else Mode.B`, the trace
remembers the classes, and whatever would see one is answered from them or refused.
"""

from __future__ import annotations

import enum
from typing import Any, NoReturn

import numpy as np

from cute_ir.ir.core import define, refuse
from cute_ir.types.dtypes import NUMBERS, Bool, Scalar

from .records import records

_PLAIN, _FLAGS = frozenset[type]({Scalar}), frozenset[type]({bool})
_HARMLESS_METHODS = {"__new__", "__init__", "__repr__", "__str__", "__format__", "__hash__", "__init_subclass__"}


def classes_of(*values: Any) -> frozenset[type]:
    """`Scalar` stands for all ordinary numbers."""
    trace, found = records(), set[type]()
    for value in values:
        if trace and id(value) in trace.chosen:
            found |= trace.chosen[id(value)][1]
        elif isinstance(value, Bool | bool | np.bool_):
            found.add(bool)
        else:
            is_subclass = isinstance(value, int | float) and not isinstance(value, np.generic)
            found.add(type(value) if is_subclass and type(value) not in (int, float) else Scalar)
    return frozenset(found)


def remember(value: Any, classes: frozenset[type]) -> Any:
    if trace := records():
        trace.chosen[id(value)] = value, classes
    return value


def is_chosen(value: Any) -> bool:
    trace = records()
    return trace is not None and id(value) in trace.chosen


def lost_classes(value: Any) -> frozenset[type]:
    """Empty, unless it is a run-time number whose type says less than Python would know."""
    classes = classes_of(value) if isinstance(value, Scalar) else _PLAIN
    return frozenset() if classes in (_PLAIN, _FLAGS) else classes


def with_own_arithmetic(classes: frozenset[type]) -> type | None:
    """A class that redefines an operator, so that its number alone cannot stand for it."""
    for cls in classes - _PLAIN - _FLAGS:
        for base in cls.__mro__:
            if base.__module__ not in ("builtins", "enum") and any(
                callable(item) and name.startswith("__") and name not in _HARMLESS_METHODS and hasattr(int, name)
                for name, item in vars(base).items()
                if getattr(item, "__module__", "enum") != "enum"
            ):
                return cls
    return None


def plain(value: Any) -> Any:
    """The number alone, as `int` and arithmetic give it."""
    if not lost_classes(value):
        return value
    return define(type(value).unknown(value.divisor, value.low, value.high), "alias", value)


def refuse_class(value: Any, what: str) -> NoReturn:
    names = sorted("number" if cls is Scalar else cls.__name__ for cls in classes_of(value))
    refuse(
        f"which {' or '.join(names)} this is depends on the path, so {what} cannot tell",
        "A kernel carries only the number. Compare it with `==`.",
    )


def operated(name: str, result: Any, operands: tuple[Any, ...]) -> Any:
    """The result of an operator on run-time numbers. Only the bitwise ones of a flag keep its class."""
    classes = classes_of(*(operand for operand in operands if isinstance(operand, NUMBERS)))
    flags = frozenset(cls for cls in classes if issubclass(cls, enum.Flag))
    if flags and name == "invert":
        refuse_class(operands[0], "`~`")
    if flags and name in ("and", "or", "xor"):
        is_sure = len(flags) == 1 and any(classes_of(operand) == flags for operand in operands)
        return remember(plain(result), flags if is_sure else flags | _PLAIN)
    if name in ("and", "or", "xor") and all(bool in classes_of(operand) for operand in operands) and classes != _FLAGS:
        return remember(plain(result), _PLAIN | _FLAGS)
    return plain(result)


def identical(a: Any, b: Any) -> Any:
    """`a is b`, for two numbers of which one is a run-time one."""
    ours, theirs = classes_of(a), classes_of(b)
    if isinstance(a, np.generic) or isinstance(b, np.generic):
        ours = theirs = _PLAIN
    if not ours & theirs:
        return False
    if ours == theirs and len(ours) == 1 and issubclass(next(iter(ours)), bool | enum.Enum):
        return a == b
    return refuse_class(a if is_chosen(a) else b, "`is`") if is_chosen(a) or is_chosen(b) else False


def is_instance(value: Any, kind: Any) -> bool:
    """As for every run-time number, it is false of `int` and `float` themselves."""
    classes = lost_classes(value)
    if isinstance(value, kind) or not classes or isinstance(1, kind) or isinstance(1.0, kind):
        return isinstance(value, kind)
    answers = {cls is not Scalar and issubclass(cls, kind) for cls in classes}
    return answers.pop() if len(answers) == 1 else refuse_class(value, "`isinstance`")


def attribute(value: Any, name: str) -> Any:
    classes = lost_classes(value)
    if name == "value" and all(issubclass(cls, enum.IntEnum | enum.IntFlag) for cls in classes):
        return plain(value)
    is_scalars = hasattr(type(value), name) and name != "__class__"
    return getattr(value, name) if is_scalars or classes <= _PLAIN | _FLAGS else refuse_class(value, f"`.{name}`")


def shows_as_number(value: Any, spec: str) -> bool:
    """Whether each of its classes shows as its number does, in a format or as `!r`."""

    def does(cls: Any) -> bool:
        if cls is Scalar or cls is bool:
            return cls is Scalar or spec not in ("", "!r")
        base: Any = int if issubclass(cls, int) else float
        if spec == "!r":
            return cls.__repr__ is base.__repr__
        has_own_text = cls.__str__ is not base.__repr__ and (cls.__str__, cls.__repr__) != (base.__str__, base.__repr__)
        return cls.__format__ is base.__format__ and not (has_own_text and not spec)

    return all(map(does, lost_classes(value)))
