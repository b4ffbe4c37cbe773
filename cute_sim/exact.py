"""Arithmetic that rounds once.

For a format narrower than float64, a result is computed in float64 and rounded to odd: if it is inexact, its last bit
is set. A second rounding, in any mode, then gives what rounding the exact result would. Results in float64 itself use
error-free transformations where those are safe, and fractions elsewhere.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from .program import Array


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    def split(value: Array) -> tuple[Array, Array]:
        scaled = value * (2.0**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    (a_high, a_low), (b_high, b_low), product = split(a), split(b), a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _to_odd(value: Array, error: Array) -> Array:
    """`value + error` rounded to odd, where `value` is that sum rounded to nearest."""
    inexact = np.abs(error) > 0
    if not inexact.any():
        return value
    too_far = inexact & (np.signbit(error) != np.signbit(value))
    bits: Array = (value.view(np.int64) - too_far) | inexact
    return bits.view(np.float64)


def sum_to_odd(a: Array, b: Array, mode: str) -> Array:
    total = _to_odd(*_two_sum(a, b))
    return np.where(total == 0, -(-a - b), total) if mode == "rm" else total


def integer_to_odd(values: Array) -> Array:
    """A 64-bit integer as a float64 rounded to odd."""
    return _to_odd(*_two_sum((values >> 32).astype(np.float64) * 2.0**32, (values & 0xFFFFFFFF).astype(np.float64)))


def round_fraction(exact: Fraction, mode: str) -> float:
    largest = sys.float_info.max
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    if mode == "rn":
        return nearest
    nearest = max(-largest, min(largest, nearest))
    if mode == "rp" or (mode == "rz" and exact < 0):
        return math.nextafter(nearest, math.inf) if nearest < exact else nearest
    return math.nextafter(nearest, -math.inf) if nearest > exact else nearest


def by_fractions(function: Callable[..., Fraction], mode: str, result: Array, where: Array, *operands: Array) -> Array:
    """Replaces `result` by the exactly rounded one at `where`, except for special values and exact zeros."""
    for index in np.flatnonzero(where & np.isfinite(operands).all(axis=0)):
        try:
            exact = function(*(Fraction(operand[index]) for operand in operands))
        except (ZeroDivisionError, ValueError):
            continue
        if exact:
            result[index] = round_fraction(exact, mode)
    return result


def square_root(value: Fraction) -> Fraction:
    """Close enough to round as the true root does."""
    scale = 1200
    scaled = (value.numerator << 2 * scale) // value.denominator
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 1 << (scale + 1))


def fma64(a: Array, b: Array, c: Array, mode: str) -> Array:
    """Boldo and Melquiond's emulation through rounding to odd, where nothing can overflow or underflow."""
    product, product_error = _two_product(a, b)
    total, total_error = _two_sum(c, product)
    fused = total + _to_odd(*_two_sum(total_error, product_error))
    safe: Array = np.asarray(np.abs(np.frexp([a, b, c])[1]).max(axis=0) < 400) & (mode == "rn")
    plain = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, -(-product - c) if mode == "rm" else product + c)
    result = np.where(safe & (np.abs(fused) > 0), fused, plain)
    return by_fractions(lambda x, y, z: x * y + z, mode, result, ~safe, a, b, c)
