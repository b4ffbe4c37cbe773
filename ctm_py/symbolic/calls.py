"""Calls that a run on symbols does not follow. A replay makes them again, so their branches need no guards."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from .guards import Formula, Guards
from .symbols import Symbol, polynomial_of, unknown

_LARGEST_RESULT = 1 << 64


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, tuple):
        return value
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return [getattr(value, field.name) for field in dataclasses.fields(value)] if is_record else ()


def _guards_in(value: Any) -> Guards | None:
    return value.guards if type(value) is Symbol else next(filter(None, map(_guards_in, _parts(value))), None)


def _remade(guards: Guards, value: Any) -> tuple[Any, Formula]:
    """The value with ints for its symbols, and how a replay makes it."""
    if type(value) is Symbol:
        return value.value, Formula("{}", (polynomial_of(value),))
    if not _guards_in(value):
        return value, Formula("{}", (guards.held(value),))
    items, formulas = zip(*(_remade(guards, part) for part in _parts(value)), strict=True)
    cls, listed = type(value), "{}, " * len(items)
    if isinstance(value, tuple):
        new = tuple.__new__
        return new(cls, items), Formula(f"{{}}({{}}, ({listed}))", (guards.held(new), guards.held(cls), *formulas))
    return cls(*items), Formula(f"{{}}({listed})", (guards.held(cls), *formulas))


def _result(guards: Guards, formula: Formula, value: Any) -> Any:
    if type(value) is int and abs(value) < _LARGEST_RESULT:
        guards.expect(Formula("type({})", (formula,)), int)
        guards.expect(Formula(f"-{_LARGEST_RESULT} < {{}} < {_LARGEST_RESULT}", (formula,)), True)
        return unknown(guards, formula, value, (-_LARGEST_RESULT, _LARGEST_RESULT))
    guards.expect(formula, value)
    return value


def call_unfollowed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A result that is an int, or each int in a NamedTuple, is a new symbol. The rest of it is guarded."""
    given = (*args, *kwargs.values())
    if not (guards := _guards_in(given)):
        return function(*args, **kwargs)
    plain, formulas = zip(*(_remade(guards, argument) for argument in given), strict=True)
    result = function(*plain[: len(args)], **dict(zip(kwargs, plain[len(args) :], strict=True)))
    named = [
        item
        for name, formula in zip(kwargs, formulas[len(args) :], strict=True)
        for item in (guards.held(name), formula)
    ]
    text = "{}(" + "{}, " * len(args) + ("**{{" + "{}: {}, " * len(kwargs) + "}}" if kwargs else "") + ")"
    called = Formula(text, (guards.held(function), *formulas[: len(args)], *named))
    if not (isinstance(result, tuple) and hasattr(result, "_fields")):
        return _result(guards, called, result)
    guards.expect(Formula("type({})", (called,)), type(result))
    items = [_result(guards, Formula(f"{{}}[{place}]", (called,)), item) for place, item in enumerate(result)]
    return tuple.__new__(type(result), items)
