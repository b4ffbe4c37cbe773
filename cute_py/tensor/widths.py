"""Why a tile's accesses are narrower than its author wants, in words that say what to change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import cute_layout as cl
from ctm_py import KernelError
from ctm_py.launch import warn
from cute_ir.ir.core import builder
from cute_ir.ir.memory import Space
from cute_ir.ir.vectors import WIDEST_ACCESS_BITS, any_run, leading_run
from cute_ir.source import current_source
from cute_ir.types.dtypes import storage_bits

if TYPE_CHECKING:
    from .tensor import Tensor

NARROWEST_ASYNC_BYTES = 4


class Limit(NamedTuple):
    cause: str
    remedy: str


def elements_in(vector_bytes: int, tile: Tensor) -> int:
    if type(vector_bytes) is not int or vector_bytes < 1 or WIDEST_ACCESS_BITS // 8 % vector_bytes:
        raise KernelError(f"`vector_bytes` is 1, 2, 4, 8 or 16, not {vector_bytes!r}")
    return max(8 * vector_bytes // storage_bits(tile.dtype), 1)


def _stride_limit(name: str, strides: Sequence[cl.IntLike], count: int) -> Limit | None:
    for stride in strides:
        if cl.known_divisor(stride) % count:
            doubt = f"{stride}, not" if type(stride) is int else "not known to be"
            return Limit(
                f"a stride of `{name}` is {doubt} a multiple of {count} elements",
                f"Pad its rows, or take each apart with cute.peel. Of a stride that the kernel works out, say "
                f"ctm.require(stride % {count} == 0, ...) first.",
            )
    return None


def memory_limit(tile: Tensor, vector_bytes: int, in_order: bool = False) -> Limit | None:
    """What keeps a tile from moving in such vectors: in any order, or `in_order` as cp.async takes them."""
    view, name, count = tile._view, tile.name, elements_in(vector_bytes, tile)
    if count == 1 or view.space is Space.REGISTER:
        return None
    contiguous, repeats = (leading_run if in_order else any_run)(view.layout)
    if contiguous % count:
        return Limit(
            f"the layout {view.layout} of this tile of `{name}` has runs of {contiguous} contiguous elements, "
            f"where a vector takes {count}",
            "Give each thread whole vectors along the mode of stride 1, which a copy's two sides must share.",
        )
    if view.swizzle and 1 << view.swizzle.base < vector_bytes:
        return Limit(
            f"the layout of `{name}` has a swizzle that keeps only {1 << view.swizzle.base} bytes together",
            "Raise the swizzle's base, or use cute.operand_layout.",
        )
    strides = [stride for _, stride in repeats]
    if view.alignment >= vector_bytes:
        return _stride_limit(name, strides, count)
    whole = tile._whole or view
    if whole.alignment < vector_bytes:
        return Limit(
            f"the alignment of `{name}` is only known to be {whole.alignment} bytes",
            f"Start it on {vector_bytes} bytes, or take each row apart with cute.peel.",
        )
    strides += [stride for stride in cl.leaves(whole.layout.stride) if type(stride) is not int]
    return _stride_limit(name, strides, count) or Limit(
        f"the alignment of this tile of `{name}` is only known to be {view.alignment} bytes",
        f"Start it at a multiple of {count} elements, and if that depends on an argument, say "
        f"ctm.require(start % {count} == 0, ...) first. Or use cute.peel.",
    )


def mask_limit(tile: Tensor, count: int) -> Limit:
    return Limit(
        f"a mask, or the edge of `{tile.name}`, may fall within a vector of {count} elements",
        f"Say ctm.require(extent % {count} == 0, ...) first, of the extent or the bound that ends it, or give the "
        "mask one value for each vector.",
    )


def refuse_narrower(limit: Limit | None, vector_bytes: int) -> None:
    if limit:
        raise KernelError(f"this cannot move {vector_bytes} bytes at a time: {limit.cause}", remedy=limit.remedy)


def warn_of_synchronous_copy(limit: Limit) -> None:
    """Once for each line, however often it is traced. A library kernel's caller could do nothing about one."""
    current, source = builder(), current_source()
    if source and not source.portable.file.startswith("cute_py/") and source not in current.warned_lines:
        current.warned_lines.add(source)
        warn(
            f"this copy is not asynchronous, as cp.async needs vectors of {NARROWEST_ASYNC_BYTES} bytes: "
            f"{limit.cause}. {limit.remedy} To accept ordinary loads, pass vector_bytes=1."
        )
