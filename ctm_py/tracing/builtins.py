"""Python's builtins on run-time values. On Python values each does what it always does."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from cute_ir import arithmetic
from cute_ir.dtypes import NUMBERS, Float32, Int32, Int64, Integer, Scalar

from .branches import truth
from .calls import stands_in_for
from .ranges import builtin_range

stands_in_for(range)(builtin_range)


def _extreme(original: Callable[..., Any], pair: Callable[[Any, Any], Scalar]) -> None:
    @stands_in_for(original)
    def extreme(*args: Any, **options: Any) -> Any:
        items = list(args[0] if len(args) == 1 else args)
        if (
            options
            or not all(isinstance(item, NUMBERS) for item in items)
            or not any(isinstance(i, Scalar) for i in items)
        ):
            return original(items, **options)
        return functools.reduce(pair, items)


_extreme(min, arithmetic.minimum)
_extreme(max, arithmetic.maximum)


def _quantifier(original: Callable[..., Any], combine: Callable[[Any, Any], Any], deciding: bool) -> None:
    @stands_in_for(original)
    def quantifier(items: Iterable[Any]) -> Any:
        """A run-time item cannot stop the iteration, so those after it are computed too."""
        result: Any = not deciding
        for test in map(truth, items):
            if test is deciding:
                return deciding
            result = combine(result, test)
        return result


_quantifier(any, operator.or_, True)
_quantifier(all, operator.and_, False)


@stands_in_for(bool)
def _bool(value: Any = False) -> Any:
    return truth(value)


def to_integer(value: Scalar) -> Scalar:
    """`int(value)`: an Int64 for a Float64, and an Int32 for any other float."""
    return value if isinstance(value, Integer) else Int64(value) if value.bits == 64 else Int32(value)


@stands_in_for(int)
def _int(*args: Any, **options: Any) -> Any:
    if args and isinstance(args[0], Scalar):
        return to_integer(args[0])
    return int(*args, **options)


@stands_in_for(float)
def _float(value: Any = 0.0) -> Any:
    if isinstance(value, Scalar):
        return value if value.is_float and value.bits >= 32 else Float32(value)
    return float(value)
