"""Loads and stores that leave elements out. A vector moves whole if all of it is wanted, else element by element."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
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


class _Accesses:
    """The accesses of a view. `places` has, for each element that they touch, the view's indices that lie there."""

    def __init__(self, view: View, mask: Sequence[Any]) -> None:
        self.view = view
        self.mask = [convert(test, Bool) for test in mask]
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

        def one_by_one() -> None:
            for at, test in enumerate(tests):
                branch(test, functools.partial(self._move, move, number, at, 1))

        def in_part() -> None:
            if any(test is not tests[0] for test in tests):
                branch(_any_of(tests), one_by_one)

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
