"""The builtins that ask what an object is, or reach into it by name."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from cute_ir.ir.core import refuse
from cute_ir.types.dtypes import Scalar
from cute_ir.types.runtime_text import RuntimeText

from . import chosen
from .branches import truth
from .comparisons import compare
from .methods import operate, receiver
from .ranges import Range
from .refusals import sample
from .trace import current_trace


def _isinstance(value: Any, kind: Any) -> bool:
    if isinstance(value, Range) and value.is_plain:
        return kind is Range or isinstance(range(0), kind)
    # A comparison method that turned a run-time number away would make it unequal to everything.
    if isinstance(value, Scalar) and current_trace().comparing and isinstance(sample(value), kind):
        return True
    return chosen.is_instance(value, kind)


def _type(*args: Any, **options: Any) -> Any:
    if len(args) == 3:
        return type(*args[:2], {"__module__": sys._getframe(1).f_globals.get("__name__"), **args[2]}, **options)
    if len(args) == 1 and (classes := chosen.lost_classes(args[0])):
        return next(iter(classes)) if len(classes) == 1 else chosen.refuse_class(args[0], "`type`")
    if len(args) == 1 and isinstance(args[0], Scalar) and current_trace().comparing:
        return type(sample(args[0]))
    if args and isinstance(args[0], Range) and args[0].is_plain:
        return range
    return str if args and isinstance(args[0], RuntimeText) else type(*args)


def _id(value: Any) -> int:
    if id(value) in current_trace().copies or chosen.is_chosen(value):
        refuse("which object this is depends on the path, so `id` cannot tell", "Keep a flag that says which it is.")
    return id(value)


def _through_receiver(function: Callable[..., Any], owner: Any, *args: Any) -> Any:
    return function(receiver(owner), *args)


_COMPARISONS = {
    "eq": "Eq",
    "ne": "NotEq",
    "lt": "Lt",
    "le": "LtE",
    "gt": "Gt",
    "ge": "GtE",
    "is_": "Is",
    "is_not": "IsNot",
}
_BY_FUNCTION: dict[Any, Callable[..., Any]] = {
    isinstance: _isinstance,
    type: _type,
    id: _id,
    operator.contains: lambda container, item: compare("In", item, container),
    operator.truth: truth,
    operator.mod: partial(operate, "mod"),
    **{function: partial(_through_receiver, function) for function in (getattr, hasattr, setattr, delattr)},
    **{getattr(operator, name): partial(compare, node) for name, node in _COMPARISONS.items()},
}
INSPECTORS = {id(function): stand_in for function, stand_in in _BY_FUNCTION.items()}
