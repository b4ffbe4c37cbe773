"""Polynomials with integer coefficients, in a normal form: two that are equal are the same tuple.

A variable is a number, and a monomial is a sorted tuple of those. So 2·x₀·x₁ - 1 is (((), -1), ((0, 1), 2)).
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]
Polynomial: TypeAlias = tuple[tuple[Monomial, int], ...]
Bounds: TypeAlias = tuple[int, int]  # both included

_MOST_REMEMBERED = 4096


def total(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    coefficients: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    return tuple(sorted(term for term in coefficients.items() if term[1]))


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def variable(index: int) -> Polynomial:
    return (((index,), 1),)


@functools.lru_cache(_MOST_REMEMBERED)
def product(a: Polynomial, b: Polynomial) -> Polynomial:
    return total((tuple(sorted(left + right)), x * y) for left, x in a for right, y in b)


@functools.lru_cache(_MOST_REMEMBERED)
def primitive(polynomial: Polynomial) -> tuple[int, Polynomial, int]:
    """(factor, part, offset), where `part` is the same for all polynomials that are `factor * part + offset`."""
    offset = polynomial[0][1] if polynomial and not polynomial[0][0] else 0
    terms = polynomial[bool(offset) :]
    if not terms:
        return 1, (), offset
    factor = math.gcd(*(coefficient for _, coefficient in terms)) * (1 if terms[-1][1] > 0 else -1)
    return factor, tuple((monomial, coefficient // factor) for monomial, coefficient in terms), offset


def bounds(polynomial: Polynomial, of_variable: Callable[[int], Bounds]) -> Bounds:
    """Each variable is counted from its least value, which shows that m·n - n is positive where m is at least 2."""
    shifted: list[tuple[Monomial, int]] = []
    for monomial, coefficient in polynomial:
        for factors in itertools.product(*[(((), of_variable(x)[0]), ((x,), 1)) for x in monomial]):
            shifted.append((sum((rest for rest, _ in factors), ()), coefficient * math.prod(n for _, n in factors)))
    low = high = 0
    for monomial, coefficient in total(shifted):
        reach = coefficient * math.prod(top - bottom for bottom, top in map(of_variable, monomial))
        low += min(reach, 0) if monomial else reach
        high += max(reach, 0) if monomial else reach
    return low, high
