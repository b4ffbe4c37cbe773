"""How MLIR spells our types and layouts."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import cute_layout as cl
from cute_ir.ir.core import Value
from cute_ir.ir.memory import Pointer, Space, Vector
from cute_ir.ir.views import View
from cute_ir.types.dtypes import DType, Scalar, storage_bits
from cute_layout import IntTuple, Layout

from ..printing import ADDRESS_SPACES, SHARED_ALIGNMENT

_FLOATS = ("f16", "bf16", "f32", "f64")
_SPACES = {Space.GLOBAL: "gmem", Space.SHARED: "smem", Space.REGISTER: "rmem"}
_DYNAMIC = re.compile(r"\?(?:\{(i64)? ?(?:div=(\d+))?\})?")
_MEMREF = re.compile(r'!cute\.memref<(.*), "(.*)">')


class Typed(NamedTuple):
    name: str
    type: str


def element(dtype: Any) -> str:
    return str(dtype.short_name) if dtype.short_name in _FLOATS else f"i{dtype.bits}"


def stored(dtype: DType) -> str:
    return dtype.short_name if dtype.short_name in _FLOATS else f"i{storage_bits(dtype)}"


def llvm_type(value: Value) -> str:
    if isinstance(value, Scalar):
        return element(value)
    if isinstance(value, Vector):
        return f"vector<{value.count}x{element(value.dtype)}>"
    space = ADDRESS_SPACES[value.space] if isinstance(value, Pointer) else 0
    return f"!llvm.ptr<{space}>" if space else "!llvm.ptr"


def memory(dtype: DType, space: Space, alignment: int, swizzle: cl.Swizzle | None = None) -> str:
    """What a `cute.ptr` and a `cute.memref` both say. The compiler leaves out an element's own alignment."""
    parts = [stored(dtype), _SPACES[space]]
    if alignment * 8 > storage_bits(dtype):
        parts.append(f"align<{min(alignment, SHARED_ALIGNMENT)}>")
    if swizzle:
        parts.append(f"S<{swizzle.bits},{swizzle.base},{swizzle.shift}>")
    return ", ".join(parts)


def memory_of(view: View) -> str:
    return memory(view.dtype, view.space, view.alignment, view.swizzle)


def memref_parts(memref_type: str) -> tuple[str, str]:
    """The memory and the layout."""
    match = _MEMREF.fullmatch(memref_type)
    return (match[1], match[2]) if match else ("", "")


def index_bits(leaf: Scalar, wide: bool) -> int:
    """The compiler computes offsets in the width of their factors, so a `wide` tensor has 64-bit factors only."""
    return 64 if wide or leaf.bits == 64 else 32


def stated_divisor(leaf: Scalar) -> int:
    """Only factors of two, which survive an overflow and are all that alignment needs."""
    return math.gcd(leaf.divisor, SHARED_ALIGNMENT)


def tuple_text(value: IntTuple, wide: bool = False) -> str:
    if isinstance(value, tuple):
        return f"({','.join(tuple_text(item, wide) for item in value)})"
    if not isinstance(value, Scalar):
        return "_" if value is None else str(value)
    facts = ["i64"] * (index_bits(value, wide) == 64) + [f"div={stated_divisor(value)}"] * (stated_divisor(value) > 1)
    return f"?{{{' '.join(facts)}}}" if facts else "?"


def layout_text(layout: Layout, wide: bool = False) -> str:
    return f"{tuple_text(layout.shape, wide)}:{tuple_text(layout.stride, wide)}"


def tiler_text(tiler: Any) -> str:
    if isinstance(tiler, tuple):
        return f"[{';'.join(map(tiler_text, tiler))}]"
    return "_" if tiler is None else layout_text(tiler if isinstance(tiler, Layout) else Layout(tiler, 1))


def describes(memref_type: str, view: View, wide: bool) -> bool:
    """Whether a type that the compiler inferred says what `cute_layout` proved of the view, and nothing more."""
    their_memory, theirs = memref_parts(memref_type)
    if their_memory != memory_of(view) or _DYNAMIC.sub("?", theirs) != _DYNAMIC.sub("?", layout_text(view.layout)):
        return False
    leaves = [leaf for leaf in cl.leaves((view.layout.shape, view.layout.stride)) if isinstance(leaf, Scalar)]
    return all(
        (is_wide or not wide) and leaf.divisor % int(divisor or 1) == 0
        for leaf, (is_wide, divisor) in zip(leaves, _DYNAMIC.findall(theirs), strict=True)
    )
