"""New tensors: over a pointer, in shared memory and in registers."""

from __future__ import annotations

from typing import Any, cast

import ctm_py as ctm
import cute_layout as cl
from cute_ir.ir.views import make_view, swizzle_alignment
from cute_ir.types.dtypes import DType, storage_bits
from cute_ir.types.hints import DTypeLike
from cute_layout import ComposedLayout, Layout, Swizzle

from .fragment import Fragment
from .hints import LayoutLike
from .tensor import Tensor, TensorMut
from .tiling import normalise

TMA_ALIGNMENT = 128


def split_layout(layout: LayoutLike, dtype: DType) -> tuple[Layout, Swizzle | None, Any]:
    """A shape, a layout or a swizzled layout on elements, as a layout, a swizzle on bytes and an offset."""
    if not isinstance(layout, ComposedLayout):
        return layout if isinstance(layout, Layout) else Layout(normalise(layout)), None, 0
    swizzle = layout.inner
    if not isinstance(swizzle, Swizzle) or not isinstance(layout.outer, Layout):
        raise ctm.KernelError(f"a tensor takes a swizzle over a plain layout, not {layout}")
    on_bytes = Swizzle(swizzle.bits, swizzle.base + storage_bits(dtype).bit_length() - 4, swizzle.shift)
    return layout.outer, on_bytes if swizzle.bits else None, layout.offset


def make_tensor(pointer: ctm.Pointer, layout: LayoutLike) -> TensorMut:
    """The memory at `pointer` through a layout. It is writable if that memory is."""
    cls = TensorMut if pointer.origin.writable else Tensor
    return cast(TensorMut, cls.__from_view__(make_view(pointer, *split_layout(layout, pointer.dtype))))


def _static_extent(layout: Layout, offset: Any) -> int:
    if not all(type(leaf) is int and leaf >= 0 for leaf in cl.leaves((layout.shape, layout.stride, offset))):
        raise ctm.KernelError(f"a new tensor needs a compile-time layout with no negative stride, not {layout}")
    return int(cl.cosize(layout) + offset) if cl.size(layout) else 0


def shared_tensor(
    dtype: DTypeLike, layout: LayoutLike, alignment: int | None = None, name: str | None = None
) -> TensorMut:
    """A new tensor in shared memory, aligned for TMA and for its swizzle. A plain shape is column-major."""
    element = ctm.as_dtype(dtype)
    plain, swizzle, offset = split_layout(layout, element)
    count, needed = _static_extent(plain, offset), TMA_ALIGNMENT
    if swizzle:  # it moves an element only within an aligned run of this many
        run = (1 << swizzle.base + swizzle.bits + max(-swizzle.shift, 0)) * 8 // storage_bits(element)
        count, needed = cl.ceil_div(count, run) * run, max(needed, swizzle_alignment(swizzle))
    return make_tensor(ctm.allocate_shared(element, count, alignment or needed, name), layout)


def register_tensor(dtype: DTypeLike, layout: LayoutLike, name: str | None = None) -> TensorMut:
    """A new tensor in this thread's registers, with no values yet."""
    element = ctm.as_dtype(dtype)
    plain, _, offset = split_layout(layout, element)
    return make_tensor(ctm.allocate_registers(element, _static_extent(plain, offset), name), layout)


def in_registers(values: Fragment, name: str | None = None) -> TensorMut:
    """A new tensor in registers that holds these values."""
    tensor = register_tensor(values.dtype, values.shape, name)
    tensor.store(values)
    return tensor
