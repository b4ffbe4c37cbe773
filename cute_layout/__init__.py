"""CuTe's layout algebra on ordinary Python values."""

from .algebra import (
    blocked_product,
    coalesce,
    complement,
    composition,
    flat_divide,
    logical_divide,
    logical_product,
    right_inverse,
    tile_to_shape,
    tiled_divide,
    zipped_divide,
)
from .basis import ScaledBasis
from .errors import LayoutError
from .int_tuple import IntTuple, idx2crd, leaves, map_leaves, product, tuple_text, unflatten
from .integers import RuntimeInt, ceil_div, known_divisor
from .layout import (
    Layout,
    cosize,
    group,
    make_identity_layout,
    make_layout,
    make_ordered_layout,
    rank,
    select,
    size,
    slice_and_offset,
)
from .swizzle import ComposedLayout, Swizzle

__all__ = [
    "ComposedLayout",
    "IntTuple",
    "Layout",
    "LayoutError",
    "RuntimeInt",
    "ScaledBasis",
    "Swizzle",
    "blocked_product",
    "ceil_div",
    "coalesce",
    "complement",
    "composition",
    "cosize",
    "flat_divide",
    "group",
    "idx2crd",
    "known_divisor",
    "leaves",
    "logical_divide",
    "logical_product",
    "make_identity_layout",
    "make_layout",
    "make_ordered_layout",
    "map_leaves",
    "product",
    "rank",
    "right_inverse",
    "select",
    "size",
    "slice_and_offset",
    "tile_to_shape",
    "tiled_divide",
    "tuple_text",
    "unflatten",
    "zipped_divide",
]
