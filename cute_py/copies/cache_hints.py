"""Accesses to global memory that tell the caches what will be needed again."""

from __future__ import annotations

from collections.abc import Sequence

import ctm_py as ctm
from cute_ir.instructions import copies
from cute_ir.ir.memory import reinterpret
from cute_ir.ir.vectors import WIDEST_ACCESS_BITS, access_groups, access_width
from cute_ir.ir.views import View
from cute_ir.types.dtypes import integer_type, storage_bits
from cute_layout.hints import Point

from ..tensor.fragment import Fragment
from ..tensor.hints import Elements
from ..tensor.tensor import Tensor, TensorMut
from ..tensor.widths import memory_limit, refuse_narrower

_VECTOR_BYTES = WIDEST_ACCESS_BITS // 8
_L1_EVICTIONS = (*copies.L2_EVICTIONS, "no_allocate")
_LOAD_MODES, _STORE_MODES = ("ca", "cg", "cs", "lu", "cv"), ("wb", "cg", "cs", "wt")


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


def _qualifiers(
    modes: Sequence[str], mode: str | None, l1: str | None, l2: str | None, prefetch_bytes: int | None = None
) -> str:
    options = ("mode", mode, modes), ("l1", l1, _L1_EVICTIONS), ("l2", l2, copies.L2_EVICTIONS)
    for name, value, choices in (*options, ("prefetch_bytes", prefetch_bytes, (64, 128, 256))):
        if value is not None and (type(value) not in (str, int) or value not in choices):
            raise ctm.KernelError(f"`{name}` is one of {', '.join(map(repr, choices))}, not {value!r}")
    if mode and l1:
        raise ctm.KernelError("`mode` and `l1` both say what L1 does", remedy="Give one of them.")
    parts = mode, l1 and f"L1::{'evict_' * (l1 != 'no_allocate')}{l1}", l2 and "L2::cache_hint"
    return "".join(f".{part}" for part in (*parts, prefetch_bytes and f"L2::{prefetch_bytes}B") if part)


def _in_words(tile: Tensor) -> tuple[View, ctm.DType, int]:
    """With the type and the number of the registers that each of its accesses moves."""
    if not isinstance(tile, Tensor) or tile.space != "global" or tile.dtype is ctm.Bool or tile._view.swizzle:
        raise ctm.KernelError(f"cache hints are for an unswizzled tile of numbers in global memory, not {tile}")
    view = tile._accessed()
    bits = access_width(view) * storage_bits(tile.dtype)
    if bits < 8:
        raise ctm.KernelError(f"an access with cache hints moves whole bytes, which {tile} does not allow")
    return view, integer_type(min(bits, 32), False), max(bits // 32, 1)


def load_hinted(
    tile: Tensor,
    *,
    l1: str | None = None,
    l2: str | None = None,
    mode: str | None = None,
    prefetch_bytes: int | None = None,
) -> Fragment:
    """`tile.load()` of global memory, with a priority in each cache: "first", "normal", "last" or "unchanged".

    `l1` may also be "no_allocate". In its place, `mode` is PTX's cache operator: "ca", "cg", "cs", "lu" or "cv".
    `prefetch_bytes` of 64, 128 or 256 has L2 fetch so many around each access.
    """
    qualifiers = _qualifiers(_LOAD_MODES, mode, l1, l2, prefetch_bytes)
    (view, word, count), policy, values = _in_words(tile), copies.policy_operands(l2), {}
    for offset, static, indices in access_groups(view):
        words = copies.hinted_access(False, qualifiers, word, count)(view.pointer + (offset + static), *policy)
        for value, places in zip(reinterpret(words if count > 1 else [words], tile.dtype), indices, strict=True):
            values.update(dict.fromkeys(places, value))
    return Fragment([values[index] for index in range(len(values))], tile.shape)


def store_hinted(
    tile: TensorMut, values: Elements, *, l1: str | None = None, l2: str | None = None, mode: str | None = None
) -> None:
    """`tile.store(values)` with the priorities of `load_hinted`. Here `mode` is "wb", "cg", "cs" or "wt"."""
    qualifiers = _qualifiers(_STORE_MODES, mode, l1, l2)
    (view, word, count), policy = _in_words(tile), copies.policy_operands(l2)
    tile._check_writable()
    items = list(map(tile.dtype, tile._spread(values.to(tile.dtype) if isinstance(values, Fragment) else values)))
    for offset, static, indices in access_groups(view):
        words = reinterpret([items[places[-1]] for places in indices], word)
        copies.hinted_access(True, qualifiers, word, count)(view.pointer + (offset + static), *words, *policy)


def prefetch(tensor: Tensor, index: Point = 0, level: str = "L2") -> None:
    """Brings the cache line of `tensor[index]` to "L2" or "L1". Nothing waits for it."""
    pointer = ctm.pointer_to(tensor, index)
    if level not in ("L1", "L2"):
        raise ctm.KernelError(f"a prefetch's level is 'L1' or 'L2', not {level!r}")
    copies.prefetch(level)(pointer)
