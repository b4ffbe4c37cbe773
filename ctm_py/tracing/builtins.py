"""Python's builtins on run-time values. On Python values each does what it always does."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cute_ir.errors import KernelError
from cute_ir.ir.core import Op, when
from cute_ir.ir.memory import Variable
from cute_ir.types import arithmetic
from cute_ir.types.dtypes import NUMBERS, Bool, Float32, Scalar
from cute_ir.types.numeric import to_integer
from cute_ir.types.runtime_text import sealed

from . import chosen
from .branches import choose, is_harmless, truth
from .calls import callee, stands_in_for
from .comparisons import compare
from .foreign import checked_callee, consumed
from .generators import Generator
from .iteration import enumerated, filtered, is_traced_source, iterator_of, mapped, source_of
from .ranges import Range, builtin_range
from .state import UNSET
from .trace import current_trace

stands_in_for(range)(builtin_range)


def _extreme(original: Callable[..., Any], pair: Callable[[Any, Any], Scalar]) -> None:
    beats = "Lt" if original is min else "Gt"

    def better(best: Any, item: Any, key: Callable[[Any], Any] | None) -> Any:
        if (
            key is None
            and all(isinstance(x, NUMBERS) for x in (best, item))
            and any(isinstance(x, Scalar) for x in (best, item))
            and not chosen.with_own_arithmetic(classes := chosen.classes_of(best, item))
        ):
            result = pair(best, item)
            return result if result is best or result is item else chosen.remember(result, classes)
        wins = compare(beats, *(callee(key)(value) if key else value for value in (item, best)))
        return choose(wins, lambda: item, lambda: best)

    @stands_in_for(original)
    def extreme(*args: Any, key: Callable[[Any], Any] | None = None, **options: Any) -> Any:
        items = list(consumed(args[0]) if len(args) == 1 else args)
        return functools.reduce(functools.partial(better, key=key), items) if items else original(items, **options)


_extreme(min, arithmetic.minimum)
_extreme(max, arithmetic.maximum)


def _rest_of_quantifier(result: Any, items: Iterator[Any], deciding: bool) -> Any:
    """After a run-time item. A later one that reads memory or may trap is computed only if Python would get to it."""
    trace, combine = current_trace(), operator.or_ if deciding else operator.and_
    before = trace.snapshot()
    while True:
        ops: list[Op] = []
        with trace.inside(ops):
            item = next(items, UNSET)
            test = item if item is UNSET else truth(item)
        if all(map(is_harmless, ops)):
            trace.block += ops
            result = result if test is UNSET else combine(result, test)
        else:
            decision = Variable(Bool.unknown())
            decision.set(result)
            with when(~result if deciding else result):
                trace.block += ops
                decision.set(result if test is UNSET else test)
            result = decision.get()
        if test is UNSET or test is deciding:
            break
    if any(before.differences([trace.snapshot(earlier=before)])):
        raise KernelError(
            "where this stops is known only at run time, but its later items change Python state",
            remedy="Write it as a loop with `break`.",
        )
    return result


def _quantifier(original: Callable[..., Any], deciding: bool) -> None:
    @stands_in_for(original)
    def quantifier(values: Iterable[Any]) -> Any:
        if hasattr(values, "__elementwise__"):
            return getattr(values, original.__name__)()
        items = iter(consumed(values))
        for test in map(truth, items):
            if test is deciding:
                return deciding
            if isinstance(test, Scalar):
                return _rest_of_quantifier(test, items, deciding)
        return not deciding


_quantifier(any, True)
_quantifier(all, False)


@stands_in_for(map)
def _map(function: Callable[..., Any], *iterables: Any, **options: Any) -> Any:
    sources = list(map(source_of, iterables))
    if len(sources) == 1 and isinstance(sources[0], Range):
        return sources[0].map(function)
    if len(sources) == 1 and isinstance(sources[0], Generator):
        return mapped(checked_callee(function), sources[0])
    return map(checked_callee(function), *sources, **options)


@stands_in_for(filter)
def _filter(function: Callable[[Any], Any] | None, iterable: Any) -> Any:
    items, test = source_of(iterable), truth if function is None else checked_callee(function)
    return filtered(test, items) if is_traced_source(items) else filter(test, consumed(items))


@stands_in_for(functools.reduce)
def _reduce(function: Callable[..., Any], iterable: Any, *initial: Any) -> Any:
    return functools.reduce(checked_callee(function), consumed(iterable), *initial)


@stands_in_for(iter)
def _iter(*args: Any) -> Any:
    return iterator_of(args[0]) if len(args) == 1 else iter(*args)


@stands_in_for(enumerate)
def _enumerate(iterable: Any, start: Any = 0) -> Any:
    items = source_of(iterable)
    if isinstance(items, Generator):
        return enumerated(items, start if isinstance(start, Scalar) else operator.index(start))
    return items.enumerated(start) if isinstance(items, Range) else enumerate(items, start)


@stands_in_for(len)
def _len(sized: Any) -> Any:
    return sized.index_type()(sized.trip_count()) if isinstance(sized, Range) else len(sealed(sized))


@stands_in_for(bool)
def _bool(value: Any = False) -> Any:
    return truth(value)


@stands_in_for(int)
def _int(*args: Any, **options: Any) -> Any:
    if args and isinstance(args[0], Scalar):
        return to_integer(chosen.plain(args[0]))
    return int(*args, **options)


@stands_in_for(float)
def _float(value: Any = 0.0) -> Any:
    if isinstance(value, Scalar):
        return chosen.plain(value) if value.is_float and value.bits >= 32 else Float32(value)
    return float(value)
