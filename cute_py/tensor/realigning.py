"""Vectors that start anywhere in a row, read as the aligned vectors around them and shifted into place.

With vectors of 4 elements, the one from column 5 of a row that starts on a vector:

    loaded      4 5 6 7 | 8 9 10 11
    shifted       5 6 7   8
"""

from __future__ import annotations

import math

import ctm_py as ctm
import cute_layout as cl
from cute_ir.ir.core import define
from cute_ir.ir.memory import Pointer, Space, as_index
from cute_ir.ir.vectors import WIDEST_ACCESS_BITS
from cute_ir.ir.views import make_view
from cute_ir.types.dtypes import Scalar, Uint32, Uint64

from .fragment import Fragment, where
from .tensor import Tensor

_WORD = 32


def _checked_modes(row: Tensor, layout: cl.Layout) -> tuple[int, int, int]:
    if not isinstance(row, Tensor) or len(cl.leaves(row.stride)) != 1:
        raise ctm.KernelError(f"load_unaligned takes one row, not {row}", remedy="Slice it first, as in x[row, :].")
    modes = (*cl.leaves(layout.shape), *cl.leaves(layout.stride)) if isinstance(layout, cl.Layout) else ()
    if len(modes) != 4 or any(type(mode) is not int or mode < 1 for mode in modes) or modes[2] != 1:
        raise ctm.KernelError(f"load_unaligned takes a compile-time layout (width, vectors):(1, step), not {layout}")
    return modes[0], modes[1], modes[3]


def _access_size(tile: Tensor, width: int, step: int) -> int:
    """The elements in one aligned access, or 0 if a plain load of the tile does as well."""
    view, bits = tile._view, tile.dtype.bits
    size, stride = math.gcd(width, step, WIDEST_ACCESS_BITS // bits), cl.leaves(tile.stride)[0]
    in_memory = view.space in (Space.GLOBAL, Space.SHARED) and not view.swizzle and bits >= 8
    gains = size * bits >= _WORD and max(8 * view.alignment, bits) < size * bits
    return size if in_memory and gains and type(stride) is int and stride == 1 else 0


def _shifted(loaded: Fragment, skew: Scalar, size: int) -> Fragment:
    """`size` fewer elements, from `skew` on, as words. It is a barrel shifter, since registers cannot be indexed."""
    words, bits = loaded.recast(Uint32), loaded.dtype.bits
    count, shift, step = (len(loaded) - size) * bits // _WORD, skew * bits, size * bits // _WORD // 2
    while step:
        words = where(shift & _WORD * step != 0, words[step : count + 2 * step], words[: count + step])
        step //= 2
    if bits >= _WORD:
        return Fragment(words[:count])
    pairs = words[1:].to(Uint64) << _WORD | words[:count].to(Uint64)
    return Fragment((pairs >> Uint64(shift % _WORD)).to(Uint32))


@ctm.traced
def load_unaligned(
    row: Tensor, first: ctm.Index, layout: cl.Layout, mask: Fragment | None = None, other: ctm.Number = 0
) -> Fragment:
    """`row.domain_offset(first).compose(layout).load(mask, other)`, in wide accesses wherever that starts.

    `layout` is (width, vectors):(1, step), and `mask` has one value for each vector. Nothing outside `row` is read.
    """
    width, vectors, step = _checked_modes(row, layout)
    if mask is not None and not (isinstance(mask, Fragment) and len(mask) == vectors):
        raise ctm.KernelError(f"`mask` must be a fragment with a value for each of {vectors} vectors, not {mask}")
    wanted = Fragment([True] * vectors if mask is None else mask, (1, vectors))
    tile = row.domain_offset(first).compose(layout)
    size = _access_size(tile, width, step)
    if not size:
        return tile.load(wanted, other)

    element_bytes = row.dtype.bits // 8
    start = row.pointer.require_aligned(element_bytes)
    skew = (Uint32(start.address()) // element_bytes + Uint32(first)) % size
    before = as_index(first, start.origin) - skew.to(start.origin.index_type)
    starts = Fragment([before + step * vector for vector in ctm.static_range(vectors)], wanted.shape)
    if any(wanted & ((starts < 0) | (starts > row.size - (width + size)))):
        words = Fragment(tile.load(wanted, other).recast(Uint32))  # as words, they leave the branch packed
    else:
        aligned = define(Pointer.unknown(row.dtype, start.origin, size * element_bytes), "alias", start + before)
        covering = row.__from_view__(make_view(aligned, cl.Layout((width + size, vectors), (1, step))))
        loaded = covering.load(wanted, other)
        words = Fragment([word for at in ctm.static_range(vectors) for word in _shifted(loaded[None, at], skew, size)])
    return words.recast(row.dtype).reshape(layout.shape)
