"""For annotations: what tensors take."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from cute_ir.types.hints import NumberLike
from cute_layout import ComposedLayout, Layout
from cute_layout.hints import IntLike, ListOf, Shape

LayoutLike: TypeAlias = Layout | ComposedLayout | Shape  # a plain shape is column-major
Selection: TypeAlias = (
    IntLike | slice | tuple["Selection", ...] | ListOf["Selection"] | None
)  # None or `:` keeps a mode
Elements: TypeAlias = NumberLike | Iterable[NumberLike]  # one number for all, or a fragment or a list with one for each
