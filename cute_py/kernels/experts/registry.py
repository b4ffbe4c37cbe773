"""Which format takes a grouped GEMM's operands."""

from __future__ import annotations

from .formats import Plain
from .scaled import Scaled

FORMATS: tuple[type[Plain], ...] = (Scaled, Plain)  # the first that accepts the operands takes them


def format_of(a: object, b: object) -> type[Plain]:
    return next(kind for kind in FORMATS if kind.accepts(a, b))
