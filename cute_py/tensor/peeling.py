"""Peeling: a row that starts anywhere, as an aligned body and the few elements before and after it.

With vectors of 4 elements, a row of 13 that starts 1 element past a vector:

    column      0 1 2 | 3 4 5 6   7 8 9 10 | 11 12
                head  | body               | tail
"""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

import ctm_py as ctm
import cute_layout as cl
from ctm_py.launch import require_or_trap
from cute_ir.ir.core import builder, define
from cute_ir.ir.memory import Pointer, Space, as_index
from cute_ir.ir.vectors import WIDEST_ACCESS_BITS
from cute_ir.ir.views import make_view
from cute_ir.types.arithmetic import check, minimum, natural_divmod
from cute_ir.types.dtypes import Bool, Scalar, storage_bits

from .coordinates import all_hold, is_less
from .tensor import Tensor

TensorT = TypeVar("TensorT", bound=Tensor)

_VECTOR_BYTES = WIDEST_ACCESS_BITS // 8


class PeeledRow(NamedTuple, Generic[TensorT]):
    """Each part is a whole tensor, at whose edges tiles clip. The head and the tail are shorter than a vector."""

    head: TensorT
    body: TensorT
    tail: TensorT


def _element_bytes(row: Tensor) -> int:
    if not isinstance(row, Tensor):
        raise ctm.KernelError(f"peel takes a tensor, not {type(row).__name__}")
    strides = cl.leaves(row.stride)
    if len(strides) != 1:
        raise ctm.KernelError(
            f"peel takes one row, but this view of `{row.name}` has the shape {cl.tuple_text(row.shape)}",
            remedy="Slice it first, as in x[row, :].",
        )
    if row._view.space not in (Space.GLOBAL, Space.SHARED) or row._view.swizzle or storage_bits(row.dtype) < 8:
        raise ctm.KernelError(f"peel takes whole bytes in unswizzled global or shared memory, not {row}")
    require_or_trap(strides[0] == 1, f"a peeled row of `{row.name}` must be contiguous")
    return storage_bits(row.dtype) // 8


def _starts_its_row(row: Tensor) -> bool:
    return row._place is not None and cl.known_divisor(row.coordinates().first[-1]) == 0


def _require_alike(row: Tensor, like: Tensor, count: int) -> None:
    """The launcher's share of the check: it knows strides, and whether an argument starts on a vector."""
    ours, theirs = row._whole, like._whole
    if not ours or not theirs or ours.pointer.op or theirs.pointer.op or builder().is_conditional():
        return
    message = f"the kernel was built for rows of `{row.name}` aligned as those of `{like.name}`"
    strides = cl.leaves(ours.layout.stride), cl.leaves(theirs.layout.stride)
    units = [[type(stride) is int for stride in own] for own in strides]  # which axes pair up is clear only if alike
    if units[0] != units[1] or any(known.message == message for known in builder().module.requirements):
        return
    whole_vectors = count * storage_bits(row.dtype) == count * storage_bits(like.dtype) == WIDEST_ACCESS_BITS
    if whole_vectors and _starts_its_row(row) and _starts_its_row(like):
        ctm.require((ours.alignment >= _VECTOR_BYTES) == (theirs.alignment >= _VECTOR_BYTES), message)
    modes = zip(cl.leaves(ours.layout.shape), *strides, strict=True)
    ctm.require(all_hold((extent <= 1) | ((own - other) % count == 0) for extent, own, other in modes), message)


def peel(row: TensorT, *, like: Tensor | None = None, width: int | None = None) -> PeeledRow[TensorT]:
    """Cuts a contiguous row so that its body starts on a vector and holds whole vectors, and is known to.

    A vector has `width` elements, by default 16 bytes of them. With `like`, the cuts fall where they do in that row,
    which must be aligned alike. Otherwise the launch is refused, or, where the launcher cannot tell, the kernel traps.
    """
    size, lead = _element_bytes(row), row if like is None else like
    lead_size = size if lead is row else _element_bytes(lead)
    width = _VECTOR_BYTES // lead_size if width is None else width
    if type(width) is not int or width < 1 or width & width - 1:
        raise ctm.KernelError(f"a vector's width is a compile-time power of two, not {width!r}")
    start, alignment = row.pointer, min(width * size, _VECTOR_BYTES)

    element = lead.pointer.require_aligned(lead_size).address() // lead_size
    before: Scalar = -(element % width).to(start.origin.index_type) % width
    aligned = start + before
    if lead is not row and aligned.alignment < alignment:
        _require_alike(row, lead, alignment // size)
        check(Bool(aligned.address() % alignment == 0), f"this row of `{row.name}` is aligned unlike `{lead.name}`'s")
    aligned = define(Pointer.unknown(row.dtype, start.origin, alignment), "alias", aligned)

    length = as_index(row.size, start.origin)
    head = before if is_less(before, length) is True else minimum(before, length)
    vectors, tail = natural_divmod(length - head, width)
    body = vectors * width
    parts = (start, head), (aligned, body), (start + (head + body), tail)
    return PeeledRow(*(row.__from_view__(make_view(pointer, cl.Layout(extent, 1))) for pointer, extent in parts))
