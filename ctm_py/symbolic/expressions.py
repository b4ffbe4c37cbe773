"""The operations of a manifest's expressions, on symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable

from cute_ir.ir.host import operate
from cute_ir.types.dtypes import DTYPES

from .symbols import Integer, Symbol, is_not_zero, is_positive, polynomial_of, select

_OPERATIONS: dict[str, Callable[..., Integer]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "lt": lambda a, b: is_positive(b - a),
    "le": lambda a, b: is_positive(b - a + 1),
    "gt": lambda a, b: is_positive(a - b),
    "ge": lambda a, b: is_positive(a - b + 1),
    "eq": lambda a, b: 1 - is_not_zero(a - b),
    "ne": lambda a, b: is_not_zero(a - b),
    "shl": lambda a, b: a << min(max(b, 0), 64),
    "shr": lambda a, b: a >> max(b, 0),
    "udiv": lambda a, b: a // b if b else 0,
    "urem": lambda a, b: a % b if b else 0,
    "min": lambda a, b: select(is_positive(b - a), a, b),
    "max": lambda a, b: select(is_positive(a - b), a, b),
    "select": select,
    "convert": lambda a: a,
}


def operate_on_symbols(name: str, dtype_name: str, *operands: Integer) -> Integer:
    """As `cute_ir.ir.host.operate`. A result that does not wrap round is guarded not to."""
    if Symbol not in map(type, operands):
        return operate(name, dtype_name, *operands)
    guards = next(operand.guards for operand in operands if type(operand) is Symbol)
    key = name, dtype_name, *map(polynomial_of, operands)
    if key not in guards.results:  # an expression repeats its common parts
        result, dtype = _OPERATIONS[name](*operands), DTYPES[dtype_name]
        fits = dtype.min <= result <= dtype.max
        guards.results[key] = result if fits else (result - dtype.min) % (1 << dtype.bits) + dtype.min
    return guards.results[key]
