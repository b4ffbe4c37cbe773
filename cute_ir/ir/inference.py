"""What follows for run-time integers from a condition that the launcher checks.

    K % 8 == 0 and K > 0     the condition is 1
    K % 8 == 0,  K > 0       so both of its sides are
    K % 8                    so this is 0
    K                        so this is a multiple of 8, and at least 8

No kernel runs unless the condition holds, so these facts are as true before the statement as after it, and are written
into the values themselves. What was derived from a value earlier merely knows less than it could.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..types.dtypes import Bool, Scalar
from .core import builder

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


class _Fact(NamedTuple):
    value: Scalar
    low: int
    high: int
    divisor: int = 1


def _exactly(value: Scalar, number: int) -> _Fact:
    return _Fact(value, number, number)


def _multiple(value: Scalar, divisor: int) -> _Fact:
    return _Fact(value, value.low, value.high, divisor)


def _like(value: Scalar, other: Scalar) -> _Fact:
    return _Fact(value, other.low, other.high, other.divisor or 1)


def _equate(a: Scalar, b: Scalar) -> Iterator[_Fact]:
    for value, other in ((a, b), (b, a)):
        builder().equal_values.setdefault(value.id, []).append(other)
        yield _like(value, other)


def _from_comparison(predicate: str, a: Scalar, b: Scalar) -> Iterator[_Fact]:
    if predicate == "eq":
        yield from _equate(a, b)
    elif predicate == "ne":
        for value, other in ((a, b), (b, a)):
            if other.low == other.high:
                yield _Fact(value, value.low + (value.low == other.low), value.high - (value.high == other.low))
    else:
        less, more = (a, b) if predicate in ("lt", "le") else (b, a)
        gap = int(predicate in ("lt", "gt"))
        yield _Fact(less, less.low, more.high - gap)
        yield _Fact(more, less.low + gap, more.high)


def _from_choice(value: Scalar, test: Scalar, if_true: Scalar, if_false: Scalar) -> Iterator[_Fact]:
    """`a and b` is `b if a else a`. Where one arm cannot give the value, the other was taken."""
    for side, arm, other in ((0, if_true, if_false), (1, if_false, if_true)):
        low, high = (1 - side, 1 - side) if arm is test else (arm.low, arm.high)
        if high < value.low or low > value.high:
            yield _exactly(test, side)
            yield _like(other, value)


def _from_zero(name: str, a: Scalar, b: Scalar) -> Iterator[_Fact]:
    if name == "sub":
        yield from _equate(a, b)
    elif name == "or":
        yield from (_exactly(a, 0), _exactly(b, 0))
    elif name == "urem" and a.low >= 0 and b.low > 0:
        yield _multiple(a, b.divisor)
    elif name == "and":
        for value, mask in ((a, b), (b, a)):
            if mask.low == mask.high >= 0:
                yield _multiple(value, ~mask.low & mask.low + 1)


def _consequences(value: Scalar) -> Iterator[_Fact]:
    """For its operands, and for the values that equal it."""
    yield from (_like(other, value) for other in builder().equal_values.get(value.id, ()))
    if value.op is None:
        return
    name, operands = value.op.name, value.op.operands
    if name in ("alias", "convert"):
        if value.min <= operands[0].low and operands[0].high <= value.max:  # so nothing wrapped
            yield _like(operands[0], value)
    elif name == "select":
        yield from _from_choice(value, *operands)
    elif value.low != value.high:
        return
    elif name == "cmp":
        predicate = value.op.attrs["predicate"]
        yield from _from_comparison(predicate if value.low else _NEGATED[predicate], *operands)
    elif name == "xor":
        yield from (_exactly(a, value.low ^ b.low) for a, b in (operands, operands[::-1]) if b.low == b.high)
    elif name == "and" and type(value) is Bool and value.low:
        yield from (_exactly(operand, 1) for operand in operands)
    elif value.low == 0 and len(operands) == 2:
        yield from _from_zero(name, *operands)


def learn(condition: Scalar) -> None:
    """The condition must be one that `host.to_expression` takes, and stay among the module's requirements."""
    pending = [_exactly(condition, 1)]
    while pending:
        value, low, high, divisor = pending.pop()
        if value.constant is not None:
            continue
        divisor = math.lcm(value.divisor, divisor) or 1
        low, high = -(-max(low, value.low) // divisor) * divisor, min(high, value.high) // divisor * divisor
        # Where the conditions contradict each other, every launch is refused and there is nothing to learn.
        if low <= high and (low, high, divisor) != (value.low, value.high, value.divisor):
            value.low, value.high, value.divisor = low, high, divisor
            pending += reversed([*_consequences(value)])  # from left to right, as they were written
