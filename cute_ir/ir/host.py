"""Integers that the launcher can compute from the arguments, as data that a manifest can hold.

An expression is a number, a leaf such as `["extent", 0, 1]` (argument 0, axis 1), or `[op, type, operand...]`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from ..errors import KernelError
from ..types.arithmetic import wrap
from ..types.dtypes import DTYPES, Scalar
from .core import Module, Op, Parameter, Value, builder

Expression: TypeAlias = Any

DEVICE_FACTS = ("multiprocessors", "resident_blocks")
MAX_EXPRESSION_DEPTH = 256
MAX_EXPRESSION_TERMS = 1 << 16

_OPERATIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "lt", "le", "gt", "ge", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "shl": lambda a, b: a << min(max(b, 0), 64),
    "shr": lambda a, b: a >> max(b, 0),
    "udiv": lambda a, b: a // b if b else 0,  # a zero divisor stops the kernel itself
    "urem": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "select": lambda test, a, b: a if test else b,
    "convert": int,
}
_EXTREMES = {"lt": "min", "gt": "max"}


def _operation(op: Op) -> tuple[str, Sequence[Value]]:
    """As a `select`, a minimum or a maximum repeats its operands, so each clamp would make a formula 4 × longer."""
    if op.name == "select" and (test := op.operands[0].op) and test.attrs.get("predicate") in _EXTREMES:
        if all(map(operator.is_, test.operands, op.operands[1:])):
            return _EXTREMES[test.attrs["predicate"]], test.operands
    return op.attrs.get("predicate", op.name), op.operands


def to_expression(number: Any, purpose: str, module: Module) -> Expression:
    terms = 0

    def count(more: int, depth: int) -> None:
        nonlocal terms
        terms += more
        if depth > MAX_EXPRESSION_DEPTH or terms > MAX_EXPRESSION_TERMS:
            raise KernelError(
                f"{purpose} is worked out before the launch, by a formula of at most {MAX_EXPRESSION_TERMS} terms "
                f"nested at most {MAX_EXPRESSION_DEPTH} deep, and this one is larger",
                remedy="Simplify it, or compute it in Python and pass it as an argument.",
            )

    def written_out(number: Any, depth: int) -> Expression:
        count(1, depth)
        if not isinstance(number, Value):
            return int(number)
        if isinstance(number, Scalar) and not number.is_float:
            if number.constant is not None:
                return number.constant
            op = number.op
            if op is None:
                recipe = next(parameter.recipe for parameter in module.parameters if parameter.value is number)
                depths = [below for _, below in terms_of(recipe)]
                count(len(depths) - 1, depth + max(depths))
                return recipe
            if op.name == "alias":
                return written_out(op.operands[0], depth + 1)
            name, operands = _operation(op)
            if name in _OPERATIONS:
                return [name, number.short_name, *map(written_out, operands, itertools.repeat(depth + 1))]
        raise KernelError(
            f"{purpose} is worked out before the launch, but this value is not known then",
            remedy="Use integer arithmetic on sizes, strides and scalar arguments alone.",
        )

    return written_out(number, 0)


def operand_count(term: Expression) -> int:
    """How many operands an operation takes; 0 for a number or a leaf."""
    if not isinstance(term, list) or not term or not isinstance(term[0], str) or term[0] not in _OPERATIONS:
        return 0
    return {"convert": 1, "select": 3}.get(term[0], 2)


def terms_of(expression: Expression) -> Iterator[tuple[Expression, int]]:
    """Each operation, leaf and number, with its depth."""
    pending = [(expression, 0)]
    while pending:
        term, depth = pending.pop()
        yield term, depth
        if operand_count(term):
            pending += [(operand, depth + 1) for operand in term[2:]]


def operate(name: str, dtype: str, *operands: int) -> int:
    return wrap(int(_OPERATIONS[name](*operands)), DTYPES[dtype])


def evaluate(expression: Expression, leaf: Callable[..., Any], operate: Callable[..., Any] = operate) -> Any:
    """The value that the kernel would compute, with `leaf(*item)` giving each leaf's."""
    if not isinstance(expression, list):
        return expression
    if expression[0] not in _OPERATIONS:
        return leaf(*expression)
    name, dtype, *operands = expression
    return operate(name, dtype, *map(evaluate, operands, itertools.repeat(leaf), itertools.repeat(operate)))


def hidden_parameter(name: str, recipe: Any, make: Callable[[], Value]) -> Any:
    """The parameter that the launcher fills by `recipe`, added if the kernel does not have it yet."""
    parameters = builder().module.parameters
    for parameter in parameters:
        if parameter.recipe == recipe:
            return parameter.value
    parameters.append(Parameter(name, make(), recipe))
    return parameters[-1].value
