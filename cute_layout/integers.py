"""The integers that a layout can hold: static ones, sympy expressions, and those known only when a kernel runs.

The algebra asks three questions of them: `equal`, `at_most` and `exact_quotient`. Each answers yes only with a proof,
so for all but static integers "no" means "not proved".
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Hashable, Iterable
from types import ModuleType
from typing import Any, Protocol, SupportsIndex, TypeAlias, cast

from .errors import LayoutError

Int: TypeAlias = Any  # within the algebra, which does arithmetic on all three kinds alike

_MOST_DECIMAL_BITS = 14000  # Python refuses to print 4,300 digits


class RuntimeInt:
    """An integer known only when a kernel runs.

    A subclass supplies `+`, `-`, `*` and `//`. Its comparisons are run-time values too, so the algebra never uses them.
    """

    __slots__ = ()

    @property
    def divisibility(self) -> int:
        """A number that the value is proved to be a multiple of."""
        raise NotImplementedError

    @property
    def identity(self) -> Hashable:
        """Equal for two values only if they are always equal."""
        raise NotImplementedError

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest that it can be."""
        return -math.inf, math.inf

    @property
    def factors(self) -> tuple[IntLike, ...]:
        """The values that it was made from, if it is a product."""
        return ()

    @staticmethod
    def natural_divmod(index: IntLike, extent: IntLike) -> tuple[IntLike, IntLike]:
        """`divmod` of an index that is not negative by an extent that is positive."""
        raise NotImplementedError


class Symbolic(Protocol):
    """A sympy expression."""

    @property
    def free_symbols(self) -> object: ...


IntLike: TypeAlias = SupportsIndex | RuntimeInt | Symbolic


def symbolic() -> ModuleType:
    from . import symbols

    return symbols


def is_symbolic(value: object) -> bool:
    sympy = sys.modules.get("sympy")
    return sympy is not None and isinstance(value, sympy.Basic)


def as_integer(value: Any, role: str) -> Int:
    """`value` as an integer that a layout can hold. `role` names it in the error."""
    if type(value) is int or isinstance(value, RuntimeInt):
        return value
    if is_symbolic(value):
        return symbolic().checked(value)
    if not isinstance(value, bool) and type(value).__name__ not in ("bool", "bool_"):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise LayoutError(f"{role} must be an integer, not the {type(value).__name__} {value!r:.60}")


def as_static(value: Any, role: str, least: int | None = None) -> int:
    number = as_integer(value, role)
    if type(number) is not int:
        raise LayoutError(f"{role} must be a static integer, not {integer_text(number)}")
    if least is not None and number < least:
        raise LayoutError(f"{role} must be at least {least}, not {number}")
    return number


def power_of_two(value: int, role: str) -> int:
    number = as_static(value, role, least=1)
    if number.bit_count() != 1:
        raise LayoutError(f"{role} must be a power of two, not {number}")
    return number


def is_constant(value: Int, constant: int) -> bool:
    return type(value) is int and value == constant


def identity_of(value: Int) -> Hashable:
    return value.identity if isinstance(value, RuntimeInt) else value


def known_divisor(value: IntLike) -> int:
    """The largest number that `value` is known to be a multiple of; 0 for zero."""
    if isinstance(value, RuntimeInt):
        return value.divisibility
    return int(symbolic().known_divisor(value)) if is_symbolic(value) else abs(int(cast(int, value)))


def multiply(a: Int, b: Int) -> Int:
    """A product that stays static when either factor is a static zero."""
    if type(a) is int and type(b) is int:
        return a * b
    return 0 if is_constant(a, 0) or is_constant(b, 0) else a * b


def _bounds(value: Int) -> tuple[float, float]:
    return value.bounds if isinstance(value, RuntimeInt) else (value, value)


def _monomial(values: Iterable[Int]) -> tuple[int, list[RuntimeInt]]:
    """A product of static and run-time integers, as a coefficient and the run-time values that it multiplies."""
    coefficient, unknowns = 1, []
    for value in values:
        low, high = _bounds(value)
        if low == high:
            coefficient *= int(low)
        elif value.factors:
            inner, more = _monomial(value.factors)
            coefficient *= inner
            unknowns += more
        else:
            unknowns.append(value)
    return coefficient, unknowns


def _cancelled(unknowns: list[RuntimeInt], divisors: list[RuntimeInt]) -> list[RuntimeInt] | None:
    """`unknowns` without `divisors`, if it has them all."""
    left = list(unknowns)
    for divisor in divisors:
        identities = [value.identity for value in left]
        if divisor.identity not in identities:
            return None
        del left[identities.index(divisor.identity)]
    return left


def equal(value: Int, *factors: Int) -> bool:
    """Whether `value` is proved to be the product of `factors`. It computes nothing at run time."""
    if any(map(is_symbolic, (value, *factors))):
        return bool(symbolic().is_zero(value - math.prod(factors)))
    (left, unknowns), (right, others) = _monomial([value]), _monomial(factors)
    return left == right and (left == 0 or _cancelled(unknowns, others) == [])


def exact_quotient(a: Int, b: Int) -> Int | None:
    """a / b, if that is proved to be an integer."""
    if type(b) is int:
        if type(a) is int:
            return a // b if b and not a % b else None
        if b in (0, 1):
            return a if b else None
    if is_symbolic(a) or is_symbolic(b):
        return symbolic().exact_quotient(a, b)
    (coefficient, unknowns), (divisor, divisors) = _monomial([a]), _monomial([b])
    left = _cancelled(unknowns, divisors)
    if left is None or divisor == 0:
        return 0 if is_constant(a, 0) else None
    common = math.gcd(coefficient, divisor) * (1 if divisor > 0 else -1)
    coefficient, divisor = coefficient // common, divisor // common
    if math.prod(value.divisibility for value in left) % divisor:
        return None
    quotient: Int = coefficient
    for value in left:
        share = math.gcd(value.divisibility, divisor)
        quotient, divisor = (
            multiply(quotient, operator.floordiv(value, share) if share > 1 else value),
            divisor // share,
        )
    return quotient


def at_most(a: Int, b: Int) -> bool:
    """Whether a <= b is proved."""
    if type(a) is int and type(b) is int:
        return a <= b
    if is_symbolic(a) or is_symbolic(b):
        return bool(symbolic().is_natural(b - a))
    if _bounds(a)[1] <= _bounds(b)[0] or equal(a, b):
        return True
    times = exact_quotient(b, a) if _bounds(a)[0] >= 0 else None
    return times is not None and _bounds(times)[0] >= 1


def natural_divmod(index: Int, extent: Int) -> tuple[Int, Int]:
    if is_constant(extent, 1) or is_constant(index, 0):
        return index, 0
    if is_constant(extent, 0):
        raise LayoutError(f"an empty shape has no index {integer_text(index)}")
    if type(index) is int and type(extent) is int:
        return divmod(index, extent)
    for value in (index, extent):
        if isinstance(value, RuntimeInt):
            return value.natural_divmod(index, extent)
    return symbolic().settled(index // extent), symbolic().settled(index % extent)


def divide_up(a: Int, b: Int) -> Int:
    """a / b rounded up, for a >= 0 and b > 0."""
    if type(a) is int and type(b) is int and b:
        return -(-a // b)
    if is_constant(b, 0):
        raise LayoutError(f"cannot divide {integer_text(a)} by 0")
    if is_symbolic(a) or is_symbolic(b):
        exact = exact_quotient(a, b)
        return symbolic().ceil_div(a, b) if exact is None else exact
    if type(b) is int and known_divisor(a) % b == 0:
        return natural_divmod(a, b)[0]
    return natural_divmod(a + (b - 1), b)[0]


def is_nameless(value: Int) -> bool:
    """Whether it prints as `?`."""
    return isinstance(value, RuntimeInt) or (is_symbolic(value) and symbolic().has_unknown(value))


def integer_text(value: Int) -> str:
    if is_nameless(value):
        divisor = known_divisor(value)
        return "?" if divisor == 1 else f"?{{div={divisor}}}"
    return f"{value:#x}" if type(value) is int and value.bit_length() > _MOST_DECIMAL_BITS else str(value)


def multiple_text(value: Int, divisor: Int) -> str:
    return f"{integer_text(value)} is a multiple of {integer_text(divisor)}"
