"""What can be proved of sympy expressions. Imported only once a layout holds one.

A symbol stands for a positive integer, unless it was declared as something else.
"""

from __future__ import annotations

import math
from typing import Any

import sympy

from .errors import LayoutError

_UNKNOWN_NAME = "?"


def settled(value: Any) -> Any:
    """A Python integer if no symbol is left."""
    return int(value) if value.is_Integer else value


def checked(value: Any) -> Any:
    if not isinstance(value, sympy.Expr) or value.has(sympy.Float) or not _is_integer(value):
        raise LayoutError(f"{value} is not known to be an integer")
    return settled(value)


def unknown() -> Any:
    """A new value with no name, which prints as `?`."""
    return sympy.Dummy(_UNKNOWN_NAME, integer=True, positive=True)


def has_unknown(value: Any) -> bool:
    return any(symbol.name == _UNKNOWN_NAME for symbol in value.free_symbols)


def _with_assumptions(value: Any) -> Any:
    """Each symbol as 1 + a natural number, so that the signs of the expanded terms decide an inequality."""
    stand_ins = {
        symbol: sympy.Dummy(integer=True, nonnegative=True)
        + (0 if symbol.is_nonnegative and not symbol.is_positive else 1)
        for symbol in value.free_symbols
        if symbol.is_positive is not False and symbol.is_integer is not False
    }
    return sympy.expand(value.xreplace(stand_ins))


def _is_integer(value: Any) -> bool:
    return bool(_with_assumptions(value).is_integer)


def is_natural(value: Any) -> bool:
    return bool(_with_assumptions(sympy.sympify(value)).is_nonnegative)


def is_zero(value: Any) -> bool:
    return bool(sympy.expand(value) == 0)


def known_divisor(value: Any) -> int:
    terms = [term.as_coeff_Mul() for term in sympy.Add.make_args(sympy.expand(value))]
    if not all(coefficient.is_Integer for coefficient, _ in terms):
        return 1
    return math.gcd(*(int(coefficient) * (2 if rest.is_even else 1) for coefficient, rest in terms))


def exact_quotient(a: Any, b: Any) -> Any:
    quotient = sympy.cancel(sympy.sympify(a) / b)
    return settled(quotient) if _is_integer(quotient) else None


def ceil_div(a: Any, b: Any) -> Any:
    return settled(sympy.ceiling(sympy.sympify(a) / b))
