"""The comparisons that Python would settle by itself: `is`, `in`, and those of tuples and lists."""

from __future__ import annotations

import array
import collections
import enum
import functools
import operator
from collections.abc import Callable, Iterator, MappingView
from typing import Any

import numpy as np

from cute_ir.ir.core import refuse
from cute_ir.ir.memory import Pointer, Space
from cute_ir.source import is_user_module
from cute_ir.types import arithmetic
from cute_ir.types.dtypes import NUMBERS, Scalar, equals_no_number
from cute_ir.types.runtime_text import is_runtime_text, refuse_reading, sealed
from cute_layout import Layout

from . import chosen, limits
from .branches import all_of, negation, truth
from .calls import callee
from .methods import MIRRORED, operate, special_method
from .ranges import Range
from .records import records
from .refusals import holds_scalar
from .snapshots import Snapshot
from .trace import current_trace

# `in` compares with each member of these, and does nothing else.
_COLLECTIONS: Any = (tuple, list, set, frozenset, dict, collections.deque, array.array, bytes, bytearray, MappingView)


def _is_copy(value: Any) -> bool:
    trace = records()
    return trace is not None and id(value) in trace.copies


def _holds_runtime(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_runtime, value))
    if isinstance(value, Layout):
        return holds_scalar((value.shape, value.stride))
    return isinstance(value, Scalar | Range | Pointer) or _is_copy(value)


def _are_runtime_sequences(a: Any, b: Any) -> bool:
    kind: Any = tuple if isinstance(a, tuple) else list
    return type(a).__eq__ is type(b).__eq__ is kind.__eq__ and _holds_runtime((a, b))


def _by_method(name: str, a: Any, b: Any) -> Any:
    """A run-time number goes first, since what does not know it may answer False where it should decline."""
    if isinstance(b, Scalar) and not isinstance(a, NUMBERS) and not hasattr(type(a), "__elementwise__"):
        name, a, b = MIRRORED[name], b, a
    if not isinstance(a, Scalar) or not special_method(b, MIRRORED[name]):
        return operate(name, sealed(a), sealed(b))
    current_trace().comparing += 1
    try:
        return operate(name, a, b)
    finally:
        current_trace().comparing -= 1


def _same_address(a: Pointer, b: Pointer) -> Any:
    if a is b or a.space is not b.space or (a.origin is not b.origin and a.space is not Space.GLOBAL):
        return a is b
    if a.space not in (Space.GLOBAL, Space.SHARED):
        refuse(f"pointers into {a.space} memory cannot be compared", "Compare their offsets.")
    return a.address() == b.address()


def _by_contents(a: Any, b: Any) -> Any:
    """`a == b` where Python's own way would miss a run-time value, and otherwise None."""
    if isinstance(a, Pointer) and isinstance(b, Pointer):
        return _same_address(a, b)
    if isinstance(a, Layout) and isinstance(b, Layout) and a != b and _holds_runtime((a, b)):
        return _equal((a.shape, a.stride), (b.shape, b.stride))
    if _are_runtime_sequences(a, b):
        return len(a) == len(b) and functools.reduce(operator.and_, map(_matches, a, b), True)
    by_identity: Any = object.__eq__
    return _identical(a, b) if type(a).__eq__ is type(b).__eq__ is by_identity else None


def _equal(a: Any, b: Any) -> Any:
    equal = _by_contents(a, b)
    return _by_method("eq", a, b) if equal is None else equal


def _matches(a: Any, b: Any) -> Any:
    """As containers compare: a NaN matches itself."""
    return a is b or truth(_equal(a, b))


def _unequal(a: Any, b: Any) -> Any:
    if any(special_method(x, "eq") and not special_method(x, "ne") for x in (a, b)) and holds_scalar((a, b)):
        return negation(_equal(a, b))
    has_own = special_method(a, "ne") or special_method(b, "ne")
    equal = None if has_own else _by_contents(a, b)
    return _by_method("ne", a, b) if equal is None else negation(equal)


def _ordered(name: str, a: Any, b: Any) -> Any:
    if not _are_runtime_sequences(a, b):
        return _by_method(name, a, b)
    result = operate(name, len(a), len(b))
    for x, y in reversed(list(zip(a, b, strict=False))):
        result = arithmetic.select(_matches(x, y), result, _ordered(name, x, y))
    return result


def _identical(a: Any, b: Any) -> Any:
    if a is b:
        return True
    if isinstance(a, NUMBERS) and isinstance(b, NUMBERS) and (isinstance(a, Scalar) or isinstance(b, Scalar)):
        return chosen.identical(a, b)
    if type(a) is type(b) and (_is_copy(a) or _is_copy(b)):
        refuse(
            f"which {type(a).__name__} this is depends on the path, so `is` cannot tell",
            "Keep a flag that says which it is.",
        )
    return False


def _in_range(item: Any, steps: range | Range) -> Any:
    start, stop, step = steps.start, steps.stop, steps.step
    between = arithmetic.select(step > 0, (start <= item) & (item < stop), (stop < item) & (item <= start))
    return between & (item % step == start % step)


def _contains(item: Any, container: Any) -> Any:
    if isinstance(container, range) or (isinstance(container, Range) and container.is_plain):
        if holds_scalar((item, container)):
            if isinstance(item, NUMBERS):
                return _in_range(item, container)
            if not equals_no_number(item):
                refuse(
                    f"a {type(item).__name__} cannot be looked for in a run-time range", "Convert it to an int first."
                )
            return False
    if is_runtime_text(container) or (is_runtime_text(item) and isinstance(container, str)):
        refuse_reading()
    own = getattr(type(container), "__contains__", None)
    if special_method(container, "contains"):  # Python's `in` would take the truth of its answer
        trace = current_trace()
        trace.comparing += isinstance(item, Scalar)
        try:
            return callee(own)(container, item)
        finally:
            trace.comparing -= isinstance(item, Scalar)
    if isinstance(container, enum.Flag) and isinstance(item, Scalar):
        return item & int(container.value) == item
    if any(issubclass(cls, enum.Flag) for cls in chosen.lost_classes(container)):
        return container & item == item
    if type(container) is np.ndarray and isinstance(item, Scalar):
        container = list(container.flat)
    if isinstance(container, _COLLECTIONS) and (_holds_runtime(item) or _has_runtime_members(container)):
        return functools.reduce(operator.or_, (_matches(member, item) for member in container), False)
    if isinstance(container, Iterator):
        current_trace().hand_over(container)
        return item in limits.bounded(container)
    if own and holds_scalar(item) and not is_user_module(module := type(container).__module__):
        if not module.startswith(("cute_", "ctm_py")):
            refuse(
                f"a run-time value cannot be looked for in a {type(container).__name__}", "Make a tuple of it first."
            )
    return callee(own)(container, item) if own else item in container


def _has_runtime_members(container: Any) -> bool:
    unhashed: Any = (tuple, list, collections.deque, MappingView)
    return isinstance(container, unhashed) and any(map(_holds_runtime, container))


def searched(method: str, *operands: Any) -> Any:
    """`count`, `index` or `remove` of a sequence. NotImplemented where Python's own gives the answer."""
    if len(operands) < 2 or not isinstance(operands[0], tuple | list | collections.deque):
        return NotImplemented
    sequence, item = operands[:2]
    if not _holds_runtime(item) and not _has_runtime_members(sequence):
        return NotImplemented
    if method == "count":
        return sum(_matches(member, item) for member in sequence)
    for member in list(sequence)[slice(*operands[2:], *[None] * (4 - len(operands)))]:
        if bool(_matches(member, item)):  # which refuses a run-time answer
            break
    return NotImplemented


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


def static_subject(subject: Any, tests_parts: bool) -> Any:
    """The subject of a `match` whose patterns only Python can test. Some test the class or identity of its parts."""
    parts = [list(slots.values()) for slots in Snapshot([subject]).slots.values()] if tests_parts else []
    if holds_scalar((subject, parts)):
        refuse("a run-time value can only be matched against numbers, with `|`, guards and `_`", "Use `if`.")
    return subject
