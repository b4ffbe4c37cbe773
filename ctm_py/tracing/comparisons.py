"""The comparisons that Python would settle by itself: `is`, `in`, and those of tuples and lists."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from cute_ir import arithmetic
from cute_ir.dtypes import Bool, Scalar
from cute_ir.errors import KernelError

from .branches import all_of, negation, truth
from .calls import callee
from .methods import operate
from .ranges import Range
from .trace import current_trace


def _holds_runtime(value: Any) -> bool:
    return any(map(_holds_runtime, value)) if isinstance(value, tuple | list) else isinstance(value, Scalar)


def _are_runtime_sequences(a: Any, b: Any) -> bool:
    kind: Any = tuple if isinstance(a, tuple) else list
    return type(a).__eq__ is type(b).__eq__ is kind.__eq__ and _holds_runtime((a, b))


def _equal(a: Any, b: Any) -> Any:
    if not _are_runtime_sequences(a, b):
        return operate("eq", a, b)
    return len(a) == len(b) and functools.reduce(operator.and_, map(truth, map(_equal, a, b)), True)


def _unequal(a: Any, b: Any) -> Any:
    return negation(_equal(a, b)) if _are_runtime_sequences(a, b) else operate("ne", a, b)


def _ordered(name: str, a: Any, b: Any) -> Any:
    if not _are_runtime_sequences(a, b):
        return operate(name, a, b)
    result = operate(name, len(a), len(b))
    for x, y in reversed(list(zip(a, b, strict=False))):
        result = arithmetic.select(_equal(x, y), result, _ordered(name, x, y))
    return result


def _identical(a: Any, b: Any) -> Any:
    if a is b:
        return True
    if Bool in (type(a), type(b)) and isinstance(a, Bool | bool) and isinstance(b, Bool | bool):
        return a == b
    if type(a) is type(b) and {id(a), id(b)} & current_trace().copies.keys():
        raise KernelError(
            f"which {type(a).__name__} this is depends on the path, so `is` cannot tell",
            remedy="Keep a flag that says which it is.",
        )
    return False


def _contains(item: Any, container: Any) -> Any:
    is_plain_range = isinstance(container, range | Range) and getattr(container, "item", None) is None
    if is_plain_range and _holds_runtime((item, container.start, container.stop, container.step)):
        start, stop, step = container.start, container.stop, container.step
        between = arithmetic.select(step > 0, (start <= item) & (item < stop), (stop < item) & (item <= start))
        return between & (item % step == start % step)
    if isinstance(container, tuple | list | set | frozenset | dict) and _holds_runtime((item, container)):
        return functools.reduce(operator.or_, (truth(_equal(item, member)) for member in container), False)
    own = getattr(type(container), "__contains__", None)  # Python's `in` would take the truth of its answer
    return callee(own)(container, item) if own else item in container


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": _equal,
    "NotEq": _unequal,
    "Lt": functools.partial(_ordered, "lt"),
    "LtE": functools.partial(_ordered, "le"),
    "Gt": functools.partial(_ordered, "gt"),
    "GtE": functools.partial(_ordered, "ge"),
    "Is": _identical,
    "IsNot": lambda a, b: negation(_identical(a, b)),
    "In": lambda item, container: truth(_contains(item, container)),
    "NotIn": lambda item, container: negation(_contains(item, container)),
}


def compare(name: str, left: Any, right: Any) -> Any:
    return _COMPARISONS[name](left, right)


def compare_chain(left: Any, link: tuple[str, Callable[[], Any]], *rest: tuple[str, Callable[[], Any]]) -> Any:
    right = link[1]()
    holds = compare(link[0], left, right)
    return all_of(holds, lambda: compare_chain(right, *rest)) if rest else holds


def static_subject(subject: Any) -> Any:
    """The subject of a `match` whose patterns only Python can test."""
    if _holds_runtime(subject):
        raise KernelError(
            "a run-time value can only be matched against numbers, with `|`, guards and `_`", remedy="Use `if`."
        )
    return subject
