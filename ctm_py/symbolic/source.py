"""Writes formulas and guards as Python, with each value computed once, and only if it is used."""

from __future__ import annotations

from collections.abc import Hashable

from . import polynomials
from .guards import Formula, Guards, Held, Range, Same
from .polynomials import Monomial, Polynomial

Operand = Polynomial | Formula | Held


class Source:
    """`lines` are statements of one function, whose globals are `namespace`."""

    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.lines: list[str] = []
        self.namespace: dict[str, object] = {}
        self._names: dict[Operand, str] = {}

    def held(self, value: object) -> str:
        return self.name(self.guards.held(value))

    def stored(self, value: object) -> str:
        """A global that is this very object."""
        self.namespace[name := f"held{len(self.namespace)}"] = value
        return name

    def inline(self, formula: Formula) -> str:
        """For another function than that of `lines`."""
        parts = [self.inline(part) if type(part) is Formula else self.name(part) for part in formula.operands]
        return formula.text.format(*parts)

    def name(self, operand: Operand) -> str:
        """A variable or a literal that holds the value from here on."""
        if operand not in self._names:
            if type(operand) is Held and type(operand.value) in (int, bool):
                text = repr(operand.value)
            elif type(operand) is Held:
                text = self.stored(operand.value)
            elif isinstance(operand, Formula):
                text = self._assigned(operand.text.format(*map(self.name, operand.operands)))
            else:
                text = self._assigned(self._sum(operand))  # type: ignore[arg-type]
            self._names[operand] = text
        return self._names[operand]

    def _assigned(self, text: str) -> str:
        if text.isalnum():
            return text
        self.lines.append(f"v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def _term(self, monomial: Monomial, coefficient: int) -> str:
        if not monomial:
            return str(coefficient)
        if coefficient != 1:
            return f"{coefficient} * {self.name(((monomial, 1),))}"
        last = self.name(self.guards.variables[monomial[-1]].formula)
        return f"{self.name(((monomial[:-1], 1),))} * {last}" if monomial[:-1] else last

    def _sum(self, polynomial: Polynomial) -> str:
        if len(polynomial) == 1 and polynomial[0][1] == 1:
            return self._term(*polynomial[0])
        added = [self._summand(monomial, n) for monomial, n in polynomial if n > 0]
        taken = [self._summand(monomial, -n) for monomial, n in polynomial if n < 0]
        return " - ".join([" + ".join(added) or "0", *taken])

    def _summand(self, monomial: Monomial, coefficient: int) -> str:
        return self.name(((monomial, 1),)) if coefficient == 1 else self._term(monomial, coefficient)

    def _breach(self, guard: Range) -> tuple[str, str]:
        """When the guard fails, and a value that tells apart the guards that might hold then."""
        polynomial, low, high = guard.polynomial, guard.low, guard.high
        if low == high:
            tests = [("!=", low)]
        else:
            tests = [("<", low)] * (low > guard.proven[0]) + [(">", high)] * (high < guard.proven[1])
            tests += [("==", hole) for hole in sorted(guard.holes) if low <= hole <= high]
        if len(tests) == 1 and len(polynomial) > 1:  # x < y is quicker than x - y < 0
            ((relation, bound),) = tests
            left = tuple(term for term in polynomial if term[1] > 0)
            right = polynomials.total([((), bound), *((m, -n) for m, n in polynomial if n < 0)])
            return f"{self.name(left)} {relation} {self.name(right)}", "None"
        value = self.name(polynomial)
        return " or ".join(f"{value} {relation} {bound}" for relation, bound in tests), value if low == high else "None"

    def check_guards(self) -> None:
        """Where one fails, the function returns None and what tells that failure from others."""
        for index, guard in enumerate(self.guards.checks):
            if type(guard) is Same:
                value, wanted = self.name(guard.formula), self.name(guard.value)
                is_literal = type(guard.value.value) in (int, bool)
                breach = f"{value} != {wanted}" if is_literal else f"{value} is not {wanted} and {value} != {wanted}"
                value = value if isinstance(guard.value.value, Hashable) else "None"
            else:
                breach, value = self._breach(guard)  # type: ignore[arg-type]
            self.lines.append(f"if {breach}: return None, {index}, {value}")
