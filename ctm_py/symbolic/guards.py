"""What a run on symbols has assumed of them.

    rows, columns = 96, 4096              # as symbols
    if columns % 8 == 0:                  # a guard: the variable `columns % 8` is 0
        grid = (rows + 63) // 64          # no guard: the result is a symbol too

Any other sizes that keep the guards would have taken the same path.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from . import polynomials
from .polynomials import Bounds, Polynomial


class Formula(NamedTuple):
    """Python's text for a value, with `{}` for each operand. Only this package's own words are ever in the text.

    An operand is a polynomial, another formula, or an object that is `Held`.
    """

    text: str
    operands: tuple[Polynomial | Formula | Held, ...] = ()


@dataclass(frozen=True, eq=False)
class Held:
    """An object that a formula uses as it is."""

    value: object


@dataclass
class Range:
    """A guard of a polynomial. `proven` are the bounds that hold without it."""

    polynomial: Polynomial
    proven: Bounds
    low: int
    high: int
    holes: set[int] = field(default_factory=set)


class Same(NamedTuple):
    """A guard that a formula gives a value that is equal to this one."""

    formula: Formula
    value: Held


class Variable(NamedTuple):
    formula: Formula
    bounds: Bounds


class Guards:
    """The variables of one run, and its guards in the order in which they can be checked."""

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.checks: list[Range | Same] = []
        self.is_open = True
        self.results: dict[Hashable, object] = {}  # of the operations of manifests
        self._indices: dict[Formula, int] = {}
        self._ranges: dict[Polynomial, Range] = {}
        self._bounds: dict[Polynomial, Bounds] = {}  # that follow from those of the variables
        self._held: dict[Hashable, Held] = {}

    def held(self, value: object) -> Held:
        return self._held.setdefault(id(value), Held(value))

    def variable(self, formula: Formula, bounds: Bounds) -> Polynomial:
        """`bounds` must follow from the guards so far."""
        index = self._indices.setdefault(formula, len(self.variables))
        if index == len(self.variables):
            self.variables.append(Variable(formula, bounds))
        return polynomials.variable(index)

    def expect(self, formula: Formula, value: object) -> None:
        if (same := Same(formula, self.held(value))) not in self.checks:
            self.checks.append(same)

    def _variable_bounds(self, index: int) -> Bounds:
        known = self._ranges.get(polynomials.variable(index))
        return (known.low, known.high) if known else self.variables[index].bounds

    def _part_bounds(self, part: Polynomial) -> Bounds:
        if part not in self._bounds:
            self._bounds[part] = polynomials.bounds(part, self._variable_bounds)
        low, high = self._bounds[part]
        known = self._ranges.get(part)
        return (max(low, known.low), min(high, known.high)) if known else (low, high)

    def bounds(self, polynomial: Polynomial) -> Bounds:
        factor, part, offset = polynomials.primitive(polynomial)
        ends = [end * factor + offset for end in self._part_bounds(part)]
        return min(ends), max(ends)

    def is_fixed(self, polynomial: Polynomial) -> bool:
        """Whether a guard has left it one value. It misses some that `bounds` finds, but is quick."""
        part = polynomials.primitive(polynomial)[1]
        known = self._ranges.get(part)
        return not part or (known is not None and known.low == known.high)

    def _guard(self, part: Polynomial, proven: Bounds) -> Range:
        if part not in self._ranges:
            self._ranges[part] = Range(part, proven, *proven)
            self.checks.append(self._ranges[part])
        return self._ranges[part]

    def _narrow(self, part: Polynomial, narrowed: Callable[[int, int], Bounds]) -> None:
        proven = self._part_bounds(part)
        if (wanted := narrowed(*proven)) != proven:
            guard = self._guard(part, proven)
            if len(part) == 1:
                self._bounds.clear()
            guard.low = wanted[0] if wanted[0] > proven[0] else guard.low
            guard.high = wanted[1] if wanted[1] < proven[1] else guard.high

    def assume_not_negative(self, polynomial: Polynomial) -> None:
        factor, part, offset = polynomials.primitive(polynomial)
        if factor > 0:
            self._narrow(part, lambda low, high: (max(low, -(offset // factor)), high))
        else:
            self._narrow(part, lambda low, high: (low, min(high, offset // -factor)))

    def assume_zero(self, polynomial: Polynomial) -> None:
        factor, part, offset = polynomials.primitive(polynomial)
        self._narrow(part, lambda low, high: (-offset // factor,) * 2)

    def assume_not_zero(self, polynomial: Polynomial) -> None:
        factor, part, offset = polynomials.primitive(polynomial)
        (root, rest), (low, high) = divmod(-offset, factor), self._part_bounds(part)
        if rest or not low <= root <= high:
            return
        if root in (low, high):
            self._narrow(part, lambda low, high: (low + (root == low), high - (root == high)))
        else:
            self._guard(part, (low, high)).holes.add(root)
