"""Accesses to global memory that tell the caches what will be needed again."""

from __future__ import annotations

import ctm_py as ctm
from cute_ir.instructions import copies
from cute_ir.ir.memory import reinterpret
from cute_ir.ir.vectors import WIDEST_ACCESS_BITS, access_groups

from ..tensor.fragment import Fragment
from ..tensor.tensor import Tensor
from ..tensor.widths import memory_limit, refuse_narrower

_VECTOR_BYTES = WIDEST_ACCESS_BITS // 8


def load_streaming(tile: Tensor) -> Fragment:
    """`tile.load(vector_bytes=16)` of global memory that is read only once, and so is the first to leave the caches."""
    if tile.space != "global" or tile.dtype is ctm.Bool:
        raise ctm.KernelError(f"a streaming load reads numbers from global memory, not {tile}")
    view, values = tile._accessed(), {}
    if view.static_size:
        refuse_narrower(memory_limit(tile, _VECTOR_BYTES), _VECTOR_BYTES)
    for offset, static, indices in access_groups(view):
        words = copies.LOAD_STREAMING(view.pointer + (offset + static))
        for value, places in zip(reinterpret(words, tile.dtype), indices, strict=True):
            values.update(dict.fromkeys(places, value))
    return Fragment([values[index] for index in range(len(values))], tile.shape)
