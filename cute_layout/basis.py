"""Strides that step through coordinates instead of memory: `4@1` adds 4 to axis 1."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from .integers import Int, identity_of, integer_text, multiply


@dataclass(frozen=True, eq=False)
class ScaledBasis:
    scale: Int
    axis: int

    def __mul__(self, factor: Int) -> ScaledBasis:
        return ScaledBasis(multiply(self.scale, factor), self.axis)

    __rmul__ = __mul__

    def _key(self) -> Hashable:
        return identity_of(self.scale), self.axis

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScaledBasis) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        return f"{integer_text(self.scale)}@{self.axis}"
