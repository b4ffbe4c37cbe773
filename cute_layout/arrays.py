"""Layouts as NumPy arrays and NumPy's strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from .basis import ScaledBasis
from .composing import running_modes
from .errors import LayoutError
from .int_tuple import as_shape, as_stride, leaves, product_each
from .integers import as_static
from .layout import Layout, leaf_modes
from .structure import is_static, size
from .swizzle import AnyLayout, ComposedLayout, Swizzle, plain

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Array: TypeAlias = Any

MAX_OFFSETS = 1 << 26


def require_static(layout: AnyLayout, operation: str) -> None:
    if not isinstance(layout, ComposedLayout):
        plain(layout, operation)
    if not is_static(layout):
        raise LayoutError(f"{operation} needs a static layout, not {layout}")


def offsets_at(layout: AnyLayout | Swizzle, indices: Array) -> Array:
    """A static layout's value at each of an array of indices."""
    if isinstance(layout, ComposedLayout):
        _require_64_bits(layout, 2 * abs(layout.offset))
        return offsets_at(layout.inner, layout.offset + offsets_at(layout.outer, indices))
    if isinstance(layout, Swizzle):
        _require_64_bits(layout, layout.period)
        return layout(indices)
    modes = running_modes(layout)
    if any(type(stride) is ScaledBasis for _, stride in modes):
        raise LayoutError(f"{layout} gives coordinates, not offsets")
    result = indices * 0
    if not indices.size:
        return result
    if any(extent == 0 for extent, _ in modes[:-1]):
        raise LayoutError(f"{layout} is empty")
    reach = 0
    for position, (extent, stride) in enumerate(modes):
        indices, digits = divmod(indices, extent) if position < len(modes) - 1 else (None, indices)
        reach += max(int(abs(digits).max()), 1) * abs(stride)
        _require_64_bits(layout, reach)
        result += digits * stride
    return result


def _require_64_bits(owner: Any, magnitude: int) -> None:
    if magnitude >> 62:
        raise LayoutError(f"the offsets of {owner} are too large for 64-bit integers")


def offsets(layout: AnyLayout) -> NDArray[np.int64]:
    """Every offset, in an array with an axis for each mode: `offsets(layout)[i, j] == layout(i, j)`."""
    import numpy as np

    require_static(layout, "offsets")
    if math.prod(extent or 1 for extent in product_each(layout.shape)) > MAX_OFFSETS:
        raise LayoutError(f"the offsets of {layout} do not fit in memory: the limit is {MAX_OFFSETS}. Slice it first")
    indices = np.arange(size(layout), dtype=np.int64)
    table: NDArray[np.int64] = offsets_at(layout, indices)
    return table.reshape(product_each(layout.shape), order="F")


def to_numpy_strides(layout: Layout, itemsize: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A shape and strides in bytes, with an axis for each leaf, as `numpy.lib.stride_tricks.as_strided` takes them."""
    require_static(plain(layout, "to_numpy_strides"), "to_numpy_strides")
    itemsize = as_static(itemsize, "the item size", least=1)
    return leaves(layout.shape), tuple(as_static(stride, "a stride") * itemsize for stride in leaves(layout.stride))


def from_numpy_strides(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Layout:
    """The layout, in elements, of an array with these strides in bytes."""
    itemsize = as_static(itemsize, "the item size", least=1)
    in_bytes = Layout(leaves(as_shape(shape)), leaves(as_stride(strides)))
    for extent, stride in leaf_modes(in_bytes):
        if as_static(stride, "a stride") % itemsize and as_static(extent, "an extent") > 1:
            raise LayoutError(f"the stride of {stride} bytes is no whole number of {itemsize}-byte elements")
    return Layout(in_bytes.shape, tuple(stride // itemsize for stride in in_bytes.stride))


def from_numpy(array: NDArray[np.generic]) -> Layout:
    """The layout of a NumPy array, from its first element."""
    if not all(hasattr(array, name) for name in ("shape", "strides", "itemsize")):
        raise LayoutError(f"from_numpy needs a NumPy array, not {type(array).__name__}")
    return from_numpy_strides(array.shape, array.strides, array.itemsize)
