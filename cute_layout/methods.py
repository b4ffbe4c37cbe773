"""Makes each operation a method of Layout and ComposedLayout too."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from .composing import composition
from .int_tuple import IntTuple, idx2crd
from .layout import Operations
from .pictures.drawing import draw
from .structure import slice_, slice_and_offset

# An operation is a function whose first parameter has one of these annotations.
_LAYOUT_ANNOTATIONS = {"Layout", "LayoutT", "AnyLayout"}


def _slice_and_offset(layout: Any, coord: IntTuple) -> tuple[Any, Any]:
    """The modes that `coord` marks with None, and the offset of the rest."""
    return slice_and_offset(coord, layout)


def _idx2crd(layout: Any, index: IntTuple) -> IntTuple:
    """The coordinate of an index, nested like the layout's shape."""
    return idx2crd(index, layout.shape)


def _crd2idx(layout: Any, coord: IntTuple) -> Any:
    """The offset of a coordinate."""
    return layout(coord)


def _repr_svg(layout: Any) -> str:
    return draw(layout).svg()


def _is_operation(value: Any) -> bool:
    annotations = iter(value.__annotations__.values()) if inspect.isfunction(value) else iter(())
    return next(annotations, "").split(" | ")[0] in _LAYOUT_ANNOTATIONS


def install(public: Mapping[str, Any]) -> None:
    methods = {name: value for name, value in public.items() if _is_operation(value)}
    methods |= {"compose": composition, "slice": slice_, "slice_and_offset": _slice_and_offset}
    methods |= {"idx2crd": _idx2crd, "crd2idx": _crd2idx, "_repr_svg_": _repr_svg}
    for name, method in methods.items():
        setattr(Operations, name, method)
