"""Swizzles: permutations of offsets that XOR one bit field into another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .int_tuple import IntTuple
from .integers import Int
from .layout import Layout


@dataclass(frozen=True)
class Swizzle:
    """XORs the `bits` bits that start at `base + shift` into those that start at `base`."""

    bits: int
    base: int
    shift: int

    def __call__(self, offset: Int) -> Int:
        mask = ((1 << self.bits) - 1) << self.base
        return (
            offset ^ ((offset >> self.shift) & mask) if self.shift >= 0 else offset ^ ((offset & mask) << -self.shift)
        )

    def __str__(self) -> str:
        return f"Sw<{self.bits},{self.base},{self.shift}>"


@dataclass(frozen=True)
class ComposedLayout:
    """coord -> inner(offset + outer(coord))."""

    inner: Swizzle
    offset: Int
    outer: Layout

    def __call__(self, *coord: IntTuple) -> Any:
        return self.inner(self.offset + self.outer(*coord))

    def __str__(self) -> str:
        return f"{self.inner} o {self.offset} o {self.outer}"
