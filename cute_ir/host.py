"""Integers that the launcher can compute from the arguments, as data that a manifest can hold.

An expression is a number, a leaf such as `["extent", 0, 1]` (argument 0, axis 1), or `[op, type, operand...]`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from .arithmetic import wrap
from .core import Module, Parameter, Value, builder
from .dtypes import DTYPES, Scalar
from .errors import KernelError

Expression: TypeAlias = Any

_OPERATIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "lt", "le", "gt", "ge", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "shl": lambda a, b: a << min(max(b, 0), 64),
    "shr": lambda a, b: a >> max(b, 0),
    "udiv": lambda a, b: a // b if b else 0,  # a zero divisor stops the kernel itself
    "urem": lambda a, b: a % b if b else 0,
    "select": lambda test, a, b: a if test else b,
    "convert": int,
}


def to_expression(number: Any, purpose: str, module: Module) -> Expression:
    if not isinstance(number, Value):
        return int(number)
    if isinstance(number, Scalar) and not number.is_float:
        if number.constant is not None:
            return number.constant
        op = number.op
        if op is None:
            return next(parameter.recipe for parameter in module.parameters if parameter.value is number)
        if op.name == "alias":
            return to_expression(op.operands[0], purpose, module)
        name = op.attrs.get("predicate", op.name)
        if name in _OPERATIONS:
            return [name, number.short_name, *(to_expression(value, purpose, module) for value in op.operands)]
    raise KernelError(
        f"{purpose} is worked out before the launch, but this value is not known then",
        remedy="Use integer arithmetic on sizes, strides and scalar arguments alone.",
    )


def evaluate(expression: Expression, leaf: Callable[..., Any]) -> Any:
    """The value that the kernel would compute, with `leaf(*item)` giving each leaf's."""
    if not isinstance(expression, list):
        return expression
    if expression[0] not in _OPERATIONS:
        return leaf(*expression)
    name, dtype, *operands = expression
    return wrap(int(_OPERATIONS[name](*(evaluate(operand, leaf) for operand in operands))), DTYPES[dtype])


def hidden_parameter(name: str, recipe: Any, make: Callable[[], Value]) -> Any:
    """The parameter that the launcher fills by `recipe`, added if the kernel does not have it yet."""
    parameters = builder().module.parameters
    for parameter in parameters:
        if parameter.recipe == recipe:
            return parameter.value
    parameters.append(Parameter(name, make(), recipe))
    return parameters[-1].value
