"""Tensors whose elements are coordinates. Tiled like a tensor of data, one says where each element came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cute_layout as cl
from cute_layout import IntTuple, Layout

from .tiling import Tiled


class CoordTensor(Tiled):
    """Element `c` is the coordinate `first + layout(c)`."""

    def __init__(self, first: tuple[Any, ...], layout: Layout) -> None:
        self.first = first
        self._layout = layout

    def __parts__(self) -> Sequence[Any]:
        return self.first, self._layout

    def __from_parts__(self, parts: Sequence[Any]) -> CoordTensor:
        return CoordTensor(*parts)

    @property
    def layout(self) -> Layout:
        return self._layout

    def _transformed(self, operation: str, argument: Any) -> CoordTensor:
        return CoordTensor(self.first, getattr(cl, operation)(self._layout, argument))

    def _sliced(self, coord: IntTuple) -> CoordTensor:
        layout, step = cl.slice_and_offset(coord, self._layout)
        steps = (*step, *[0] * (len(self.first) - len(step))) if isinstance(step, tuple) else (0,) * len(self.first)
        return CoordTensor(tuple(start + moved for start, moved in zip(self.first, steps, strict=True)), layout)

    def __getitem__(self, coord: Any) -> Any:
        """A coordinate, or with `None` or `:` in `coord` a slice."""
        coord = self._checked(coord)
        part = self._sliced(coord)
        return part if any(digit is None for digit in cl.leaves(coord)) else part.first

    def __repr__(self) -> str:
        return f"CoordTensor({cl.tuple_text(self.first)} o {self._layout})"


def identity_tensor(shape: IntTuple) -> CoordTensor:
    """The tensor whose element at each coordinate is that coordinate, flattened."""
    return CoordTensor((0,) * len(cl.leaves(shape)), cl.make_identity_layout(shape))
