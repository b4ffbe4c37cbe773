"""The integers that a layout can hold: static ones, and those known only when a kernel runs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeAlias

Int: TypeAlias = Any


class RuntimeInt:
    """An integer known only when a kernel runs.

    A subclass supplies `+`, `-` and `*`. Its comparisons are run-time values too, so the algebra never uses them.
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

    @staticmethod
    def natural_divmod(index: Int, extent: Int) -> tuple[Int, Int]:
        """`divmod` of an index that is not negative by an extent that is positive."""
        raise NotImplementedError


def is_constant(value: Int, constant: int) -> bool:
    return type(value) is int and value == constant


def identity_of(value: Int) -> Hashable:
    return value.identity if isinstance(value, RuntimeInt) else value  # type: ignore[no-any-return]


def known_divisor(value: Int) -> int:
    """The largest number that `value` is known to be a multiple of; 0 for zero."""
    return value.divisibility if isinstance(value, RuntimeInt) else abs(int(value))


def multiply(a: Int, b: Int) -> Int:
    """A product that stays static when either factor is a static zero."""
    return 0 if is_constant(a, 0) or is_constant(b, 0) else a * b


def natural_divmod(index: Int, extent: Int) -> tuple[Int, Int]:
    if is_constant(extent, 1) or is_constant(index, 0):
        return index, 0
    for value in (index, extent):
        if isinstance(value, RuntimeInt):
            return value.natural_divmod(index, extent)
    return index // extent, index % extent


def ceil_div(a: Int, b: Int) -> Int:
    if type(b) is int and known_divisor(a) % b == 0:
        return natural_divmod(a, b)[0]
    return natural_divmod(a + (b - 1), b)[0]


def integer_text(value: Int) -> str:
    if isinstance(value, RuntimeInt):
        return "?" if value.divisibility == 1 else f"?{{div={value.divisibility}}}"
    return str(value)
