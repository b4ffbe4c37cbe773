"""Loads and stores that leave elements out. A vector moves whole if all of it is wanted, else in smaller parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from cute_ir.ir import views
from cute_ir.ir.core import builder, emit
from cute_ir.ir.memory import Space, allocate
from cute_ir.ir.vectors import access_groups
from cute_ir.ir.views import View
from cute_ir.types.arithmetic import convert, select
from cute_ir.types.dtypes import Bool, Scalar
from cute_layout import Layout

from .coordinates import all_hold

_MOST_TERMS = 16  # of a sum that is taken apart
_DEEPEST_LOGIC = 4
_LONGEST_VECTOR = 32  # elements


def branch(condition: Any, if_true: Callable[[], None], if_false: Callable[[], None] = lambda: None) -> None:
    """A run-time `if` for library code that changes no Python state in its arms."""
    test = convert(condition, Bool)
    if test.constant is not None:
        return if_true() if test.constant else if_false()
    op = emit("if", (test,))
    op.regions = ([], [])
    for region, arm in zip(op.regions, (if_true, if_false), strict=True):
        with builder().inside(region):
            arm()


def _part(view: View, offset: Any, count: int) -> View:
    return views.make_view(view.pointer, Layout(count, 1), view.swizzle, offset)


def _any_of(tests: Sequence[Scalar]) -> Scalar:
    return functools.reduce(lambda a, b: a | b, {test.id: test for test in tests}.values())


def _identity(value: Scalar) -> Hashable:
    return ("value", value.id) if value.constant is None else value.constant


def _side_of(index: Scalar, limit: Scalar) -> Hashable:
    """Equal for indices on one side of `limit`: `8 * i + 0` to `8 * i + 7` are all below a multiple of 8, or none is.

    Only powers of two count, so this also holds where a sum wraps around.
    """
    terms: list[Scalar] = []
    step, pending = 0, [index]
    while pending:
        term = pending.pop()
        if term.constant is not None:
            step += term.low
        elif term.op and term.op.name == "add" and len(terms) + len(pending) < _MOST_TERMS:
            pending += term.op.operands
        else:
            terms.append(term)
    run = math.gcd(_LONGEST_VECTOR, limit.divisor, *(term.divisor for term in terms))
    return tuple(term.id for term in terms), step // run, _identity(limit), type(index)


def _meaning(test: Scalar, depth: int = 0) -> Hashable:
    """Equal for two Bools only if they always are."""
    op = test.op
    if op is None or test.constant is not None:
        return _identity(test)
    if op.name in ("and", "or", "xor", "select") and depth < _DEEPEST_LOGIC:
        return op.name, *(_meaning(operand, depth + 1) for operand in op.operands)
    if op.name == "cmp" and not op.operands[0].is_float:
        predicate, (a, b) = op.attrs["predicate"], op.operands
        if predicate in ("lt", "ge"):
            return predicate, _side_of(a, b)
        if predicate in ("gt", "le"):
            return predicate, _side_of(b, a)
    return _identity(test)


def unified(mask: Sequence[Any]) -> list[Scalar]:
    """The mask, with the very same value for elements that are proved to agree."""
    tests = [convert(test, Bool) for test in mask]
    firsts: dict[Hashable, Scalar] = {}
    distinct = {test.id: test for test in tests}
    chosen = {number: firsts.setdefault(_meaning(test), test) for number, test in distinct.items()}
    return [chosen[test.id] for test in tests]


def uniform_width(mask: Sequence[Scalar], width: int) -> int:
    """The longest runs, of up to `width` elements, within which a unified mask does not change."""
    while any(test is not mask[at - at % width] for at, test in enumerate(mask)):
        width //= 2
    return width


def masked_width(view: View, mask: Sequence[Any]) -> int:
    """The fewest elements that an access under this mask may move."""
    accesses = _Accesses(view, mask)
    return uniform_width(accesses.wanted, len(accesses.groups[0][2]))


class _Accesses:
    """The accesses of a view. `places` has, for each element that they touch, the view's indices that lie there."""

    def __init__(self, view: View, mask: Sequence[Any]) -> None:
        self.view = view
        self.mask = unified(mask)
        self.groups = list(access_groups(view))
        self.places = [indices for _, _, group in self.groups for indices in group]
        self.wanted = [_any_of([self.mask[index] for index in indices]) for indices in self.places]

    def visit(self, move: Callable[[View, int], None]) -> None:
        """Calls `move` with each wanted run of elements, and the number of its first place."""

        def every_vector() -> None:
            for number in range(len(self.groups)):
                self._move(move, number, 0, len(self.groups[number][2]))

        def wanted_vectors() -> None:
            for number in range(len(self.groups)):
                self._move_wanted(move, number)

        alike = all(test is self.wanted[0] for test in self.wanted)
        branch(all_hold(self.wanted), every_vector, (lambda: None) if alike else wanted_vectors)

    def _move(self, move: Callable[[View, int], None], number: int, start: int, count: int) -> None:
        offset, static, group = self.groups[number]
        move(_part(self.view, offset + (static + start), count), number * len(group) + start)

    def _move_wanted(self, move: Callable[[View, int], None], number: int) -> None:
        width = len(self.groups[number][2])
        tests = self.wanted[number * width : (number + 1) * width]
        run = uniform_width(tests, width)

        def run_by_run() -> None:
            for at in range(0, width, run):
                branch(tests[at], functools.partial(self._move, move, number, at, run))

        def in_part() -> None:
            if run < width:
                branch(_any_of(tests), run_by_run)

        if len(self.groups) == 1:
            return in_part()
        branch(all_hold(tests), functools.partial(self._move, move, number, 0, width), in_part)


def masked_load(view: View, mask: Sequence[Any], others: Sequence[Any]) -> list[Scalar]:
    if all_hold(mask) is True:
        return views.load(view)
    accesses = _Accesses(view, mask)
    count = len(accesses.places)
    landed = views.make_view(allocate(Space.REGISTER, view.dtype, count, 16, "masked load"), Layout(count, 1))
    views.store(landed, [others[indices[0]] for indices in accesses.places])
    accesses.visit(lambda part, first: views.store(_part(landed, first, part.static_size), views.load(part)))
    values: dict[int, Scalar] = {}
    for value, wanted, indices in zip(views.load(landed), accesses.wanted, accesses.places, strict=True):
        for index in indices:
            alike = accesses.mask[index] is wanted and others[index] is others[indices[0]]
            values[index] = value if alike else select(mask[index], value, convert(others[index], view.dtype))
    return [values[index] for index in range(len(values))]


def masked_store(view: View, values: Sequence[Scalar], mask: Sequence[Any]) -> None:
    if all_hold(mask) is True:
        return views.store(view, values)
    accesses = _Accesses(view, mask)
    last = [
        functools.reduce(lambda old, index: select(mask[index], values[index], old), later, values[first])
        for first, *later in accesses.places
    ]
    accesses.visit(lambda part, first: views.store(part, last[first : first + part.static_size]))
