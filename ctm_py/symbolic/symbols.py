"""Integers that have a value, and also a formula for it.

Arithmetic extends the formula. Whatever else could learn something of the value adds a guard: a comparison guards its
outcome, and hashing, indexing and printing guard the value itself. A symbol is an `int` to `isinstance` alone, so no C
code reads one unseen.
"""

from __future__ import annotations

import numbers
import operator
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

from . import polynomials
from .guards import Formula, Guards
from .polynomials import Bounds, Polynomial

Integer: TypeAlias = Any  # an int or a `Symbol`, which host code takes for an int

_BELOW_LARGEST_F32 = 3.4e38
_MOST_TERMS, _HIGHEST_DEGREE = 8, 6  # a larger polynomial becomes one variable, which keeps products small


def polynomial_of(number: Integer) -> Polynomial:
    return number.polynomial if type(number) is Symbol else polynomials.constant(int(number))


def value_of(number: Integer) -> Any:
    """Its value in this run, with no guard."""
    return number.value if type(number) in (Symbol, FloatSymbol) else number


def bounds_of(number: Integer) -> Bounds:
    return number.guards.bounds(number.polynomial) if type(number) is Symbol else (number, number)


def _symbol(guards: Guards, polynomial: Polynomial, value: int) -> Integer:
    if not guards.is_open:
        raise RuntimeError("a size was kept from an earlier call of a function that is replayed on any shape")
    if guards.is_fixed(polynomial):
        return value
    if len(polynomial) > _MOST_TERMS or max(len(monomial) for monomial, _ in polynomial) > _HIGHEST_DEGREE:
        polynomial = guards.variable(Formula("{}", (polynomial,)), guards.bounds(polynomial))
    return Symbol(guards, polynomial, value)


def unknown(guards: Guards, formula: Formula, value: int, bounds: Bounds) -> Integer:
    return value if bounds[0] == bounds[1] else _symbol(guards, guards.variable(formula, bounds), value)


def _derived(text: str, operands: tuple[Integer, ...], value: int, bounds: Bounds) -> Integer:
    guards = next((operand.guards for operand in operands if type(operand) is Symbol), None)
    return unknown(guards, Formula(text, tuple(map(polynomial_of, operands))), value, bounds) if guards else value


def _binary(compute: Callable[[Integer, Integer], Any], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator and its reflection. Beside anything but an integer, a symbol is its guarded value."""

    def apply(a: Any, b: Any) -> Any:
        if type(a) in (Symbol, int, bool) and type(b) in (Symbol, int, bool):
            return compute(a, b)
        if not all(isinstance(operand, numbers.Number) for operand in (a, b)):
            return NotImplemented
        return plain(*[operand.pinned() if type(operand) is Symbol else operand for operand in (a, b)])

    return apply, lambda a, b: apply(b, a)


def _guards_of(a: Integer, b: Integer) -> Guards:
    guards: Guards = (a if type(a) is Symbol else b).guards
    if type(b) is Symbol and b.guards is not guards:
        raise RuntimeError("a size was kept from an earlier call of a function that is replayed on any shape")
    return guards


def _add(a: Integer, b: Integer) -> Integer:
    summed = polynomials.total(polynomial_of(a) + polynomial_of(b))
    return _symbol(_guards_of(a, b), summed, value_of(a) + value_of(b))


def _multiply(a: Integer, b: Integer) -> Integer:
    return _symbol(_guards_of(a, b), polynomials.product(polynomial_of(a), polynomial_of(b)), value_of(a) * value_of(b))


def _floor_divide(a: Integer, b: Integer) -> Integer:
    if b <= 0:
        return -a // -b if b else 1 // 0
    value = value_of(a) // value_of(b)
    if type(b) is not Symbol and not any(coefficient % b for monomial, coefficient in a.polynomial if monomial):
        return _symbol(a.guards, polynomials.total((monomial, n // b) for monomial, n in a.polynomial), value)
    corners = [x // y for x in bounds_of(a) for y in bounds_of(b)]
    return _derived("{} // {}", (a, b), value, (min(corners), max(corners)))


def _remainder(a: Integer, b: Integer) -> Integer:
    if b <= 0:
        return -(-a % -b) if b else 1 % 0
    value, (low, high) = value_of(a) % value_of(b), bounds_of(a)
    if low >= 0 and high < bounds_of(b)[0]:
        return a
    if type(b) is Symbol:
        return _derived("{} % {}", (a, b), value, (0, bounds_of(b)[1] - 1))
    rest = polynomials.total((monomial, coefficient % b) for monomial, coefficient in a.polynomial)
    if a.guards.is_fixed(rest):
        return value
    return unknown(a.guards, Formula("{} % {}", (rest, polynomial_of(b))), value, (0, b - 1))


def _bitwise(text: str, plain: Callable[[int, int], int]) -> tuple[Any, Any]:
    def compute(a: Integer, b: Integer) -> Integer:
        if plain is operator.and_ and type(b) is int and b >= 0 and not b & (b + 1):
            return a % (b + 1)
        ends = (*bounds_of(a), *bounds_of(b))
        limit = 1 << max(map(int.bit_length, map(int, ends)))
        if limit <= 2 and min(ends) >= 0 and type(a) is not type(b):  # a truth and a constant
            flag, other = (a, b) if type(a) is Symbol else (b, a)
            return plain(0, int(other)) + flag * (plain(1, int(other)) - plain(0, int(other)))
        return _derived(text, (a, b), plain(value_of(a), value_of(b)), (-limit if min(ends) < 0 else 0, limit - 1))

    return _binary(compute, plain)


def _is_not_negative(number: Integer) -> bool:
    holds: bool = value_of(number) >= 0
    if type(number) is Symbol:
        number.guards.assume_not_negative(polynomial_of(number if holds else -1 - number))
    return holds


def _pinning(plain: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *given: plain(*[item.pinned() if type(item) is Symbol else item for item in given])


@numbers.Integral.register
class Symbol:
    __slots__ = ("guards", "polynomial", "value")
    __stands_for_int__ = True
    __array_ufunc__ = None  # so NumPy's scalars leave arithmetic to the methods here

    def __init__(self, guards: Guards, polynomial: Polynomial, value: int) -> None:
        self.guards, self.polynomial, self.value = guards, polynomial, value

    @property  # type: ignore[misc]
    def __class__(self) -> type[int]:  # type: ignore[override]
        return int

    def pinned(self) -> int:
        """Its value, which every replay must have too."""
        self.guards.assume_zero(polynomial_of(self - self.value))
        return self.value

    def __bool__(self) -> bool:
        (self.guards.assume_not_zero if self.value else self.guards.assume_zero)(self.polynomial)
        return bool(self.value)

    def __neg__(self) -> Integer:
        return self * -1

    def __pos__(self) -> Integer:
        return self

    def __invert__(self) -> Integer:
        return -1 - self

    def __abs__(self) -> Integer:
        return self if self >= 0 else -self

    def __divmod__(self, other: Integer) -> tuple[Integer, Integer]:
        return self // other, self % other

    def __rdivmod__(self, other: Integer) -> tuple[Integer, Integer]:
        return other // self, other % self

    def __deepcopy__(self, memo: object = None) -> Symbol:
        return self

    __copy__ = __deepcopy__

    def bit_length(self) -> Integer:
        most = max(map(int.bit_length, bounds_of(self)))
        return _derived("{}.bit_length()", (self,), self.value.bit_length(), (0, most))

    __add__, __radd__ = _binary(_add, operator.add)
    __sub__, __rsub__ = _binary(lambda a, b: a + -b, operator.sub)
    __mul__, __rmul__ = _binary(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _binary(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _binary(_remainder, operator.mod)
    __lshift__, __rlshift__ = _binary(lambda a, b: a * (1 << int(b)), operator.lshift)
    __rshift__, __rrshift__ = _binary(lambda a, b: a // (1 << int(b)), operator.rshift)
    __and__, __rand__ = _bitwise("{} & {}", operator.and_)
    __or__, __ror__ = _bitwise("{} | {}", operator.or_)
    __xor__, __rxor__ = _bitwise("{} ^ {}", operator.xor)
    __ge__, __le__ = _binary(lambda a, b: _is_not_negative(a - b), operator.ge)
    __gt__, __lt__ = _binary(lambda a, b: _is_not_negative(a - b - 1), operator.gt)
    __eq__ = _binary(lambda a, b: not a - b, operator.eq)[0]
    __truediv__, __rtruediv__ = _binary(_pinning(operator.truediv), operator.truediv)
    __pow__, __rpow__ = _binary(_pinning(operator.pow), operator.pow)
    __index__ = __int__ = pinned
    __float__, __hash__, __repr__, __format__ = map(_pinning, (float, hash, repr, format))
    __round__, bit_count = _pinning(round), _pinning(int.bit_count)


class FloatSymbol:
    """A float that can only be passed on to a kernel, or be pinned."""

    __slots__ = ("formula", "guards", "value")

    def __init__(self, guards: Guards, formula: Formula, value: float) -> None:
        self.guards, self.formula, self.value = guards, formula, value

    def fits_f32(self) -> bool:
        fits = abs(self.value) < _BELOW_LARGEST_F32
        self.guards.expect(Formula(f"abs({{}}) < {_BELOW_LARGEST_F32}", (self.formula,)), fits)
        return fits

    def pinned(self) -> float:
        bits = struct.Struct("d").pack  # since 0.0 equals -0.0, and NaN nothing
        self.guards.expect(Formula("{}({})", (self.guards.held(bits), self.formula)), bits(self.value))
        return self.value


def as_integer(number: Any) -> Integer:
    return number if type(number) is Symbol else int(number)


def pinned(number: Any) -> Any:
    return number.pinned() if type(number) in (Symbol, FloatSymbol) else number


# What follows takes ints and symbols alike, and adds no guard, so both outcomes belong to one class of shapes.


def is_positive(number: Integer) -> Integer:
    """1 or 0."""
    low, high = bounds_of(number)
    if (low, high) == (0, 1):
        return number
    return _derived("{} > 0", (number,), int(value_of(number) > 0), (int(low > 0), int(high > 0)))


def is_not_zero(number: Integer) -> Integer:
    low, high = bounds_of(number)
    if low >= 0 or high <= 0:
        return is_positive(number if low >= 0 else -number)
    return _derived("{} != 0", (number,), int(value_of(number) != 0), (0, 1))


def select(test: Integer, chosen: Integer, other: Integer) -> Integer:
    if type(test) is not Symbol:
        return chosen if test else other
    ends, value = (*bounds_of(chosen), *bounds_of(other)), value_of(chosen if test.value else other)
    return _derived("{} if {} else {}", (chosen, test, other), value, (min(ends), max(ends)))


def both_positive(a: Integer, b: Integer) -> bool:
    """With one guard, on the outcome."""
    if type(a) is int and type(b) is int:
        return a > 0 and b > 0
    if 0 in (is_proven := [_proven_positive(a), _proven_positive(b)]):
        return False
    if 1 in is_proven:
        return bool(a > 0 and b > 0)
    return bool(_derived("{} > 0 < {}", (a, b), int(a.value > 0 < b.value), (0, 1)))


def _proven_positive(number: Integer) -> bool | None:
    low, high = bounds_of(number)
    return True if low > 0 else False if high <= 0 else None
