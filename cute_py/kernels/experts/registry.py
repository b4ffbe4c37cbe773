"""Which format takes a grouped GEMM's operands."""

from __future__ import annotations

from .formats import Plain
from .quantized import WeightOnly
from .scaled import Scaled

FORMATS: tuple[type[Plain], ...] = (Scaled, WeightOnly, Plain)  # the first that accepts the operands takes them


def format_of(a: object, b: object) -> type[Plain]:
    return next(kind for kind in FORMATS if kind.accepts(a, b))
