"""Views, their transforms and slices, and their loads and stores, as `cute` ops.

NVIDIA's compiler does the algebra again, and its result stands only where its type says what `cute_layout` proved.
Otherwise the view is made anew from our pointer and layout.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import cute_layout as cl
from cute_ir.ir.core import Module, Op
from cute_ir.ir.memory import Space
from cute_ir.ir.views import View, runtime_leaves, swizzle_period
from cute_ir.lowering.accesses import access_width, element_offsets
from cute_ir.types.arithmetic import constant
from cute_ir.types.dtypes import Bool, Int64, Scalar, storage_bits
from cute_layout import IntTuple, Layout

from ..printing import SHARED_ALIGNMENT
from . import spelling
from .compiler import result_type
from .instructions import InstructionPrinter
from .spelling import Typed, layout_text, memory_of, memref_parts, stored, tuple_text

_INT32_LIMIT = 1 << 31
_DIVIDES = ("logical_divide", "zipped_divide", "tiled_divide", "flat_divide")
VIEW_OPS = ("view", "transform", "slice", "load", "store", "load_element", "store_element")
VIEW_ATTRIBUTES = {"operation", "argument", "coord"}  # an op with any other goes through the shared lowering


def _modes(layout: Layout) -> list[tuple[Any, Any]]:
    return list(zip(cl.leaves(layout.shape), cl.leaves(layout.stride), strict=True))


def _is_wide(view: View) -> bool:
    return view.pointer.origin.index_type is Int64


def is_expressible(view: View) -> bool:
    """Whether a `cute.memref` can mean this view. The compiler's static offsets have 32 bits."""
    if view.space is Space.TMEM:
        return False
    swizzle, modes = view.swizzle, _modes(view.layout)
    if swizzle and (view.space is not Space.SHARED or swizzle.shift < 0 or swizzle_period(swizzle) > SHARED_ALIGNMENT):
        return False
    if storage_bits(view.dtype) < 8 or "()" in tuple_text(view.layout.shape):
        return False
    extents = [extent for extent, _ in modes if type(extent) is int]
    reach = sum(abs(stride) * (extent if type(extent) is int else 1) for extent, stride in modes if type(stride) is int)
    return 0 < math.prod(extents) < _INT32_LIMIT and reach < _INT32_LIMIT


def _divides_single_modes(layout: Layout, tiler: Any) -> bool:
    """A type does not show a run-time leaf's value, so those are left to the compiler only in this plain case."""
    if isinstance(tiler, tuple):
        return all(map(_divides_single_modes, layout, tiler))
    return tiler is None or len(cl.leaves(layout.shape)) == 1


def _by_access(view: View) -> tuple[Layout, list[int]]:
    """The view as (one access, accesses), without its modes of stride 0, and each element's index in that layout."""
    width, modes = access_width(view), _modes(view.layout)
    run: list[int] = []  # the modes that an access spans
    span = 1
    while span % width:
        run.append(next(i for i, (n, stride) in enumerate(modes) if n > 1 and type(stride) is int and stride == span))
        span *= modes[run[-1]][0]
    outer = {i: (n, stride) for i, (n, stride) in enumerate(modes) if i not in run and cl.known_divisor(stride)}
    if run:
        outer[run[-1]] = (span // width, width)
    rest = [(i, *outer[i]) for i in sorted(outer) if outer[i][0] > 1] or [(-1, 1, 0)]
    places, extents, strides = zip(*rest, strict=True)
    steps = {place: width * math.prod(extents[:position]) for position, place in enumerate(places)}

    def offsets(stride_of: dict[int, int]) -> list[int]:
        return element_offsets(
            Layout(tuple(n for n, _ in modes), tuple(stride_of.get(i, 0) for i in range(len(modes))))
        )

    within = offsets({i: modes[i][1] for i in run})
    run_step = steps.pop(run[-1], 0) if run else 0
    indices = [at % width + at // width * run_step + beyond for at, beyond in zip(within, offsets(steps), strict=True)]
    return Layout((width, extents), (1, strides)), indices


class ViewPrinter(InstructionPrinter):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._memrefs: dict[int, Typed] = {}

    def call(self, op: str, *operands: Typed, result: str) -> Typed:
        """An op in the usual syntax. One with no operands is a constant."""
        text = f"{op}({', '.join(o.name for o in operands)}) : ({', '.join(o.type for o in operands)}) -> {result}"
        return Typed(self.assign(text) if operands else self.once(text), result)

    def statement(self, op: str, *operands: Typed, suffix: str = "") -> None:
        self.line(f"{op}({', '.join(o.name for o in operands)}) : ({', '.join(o.type for o in operands)}){suffix}")

    def inferred(self, op: str, source: Typed, argument: Typed, result: str) -> Typed:
        """An op whose syntax leaves out its result's type."""
        return Typed(self.assign(f"{op}({source.name}, {argument.name}) : {source.type}, {argument.type}"), result)

    def _index(self, leaf: Scalar, wide: bool) -> Typed:
        bits, divisor = spelling.index_bits(leaf, wide), spelling.stated_divisor(leaf)
        index = self.cast("sext" if leaf.is_signed else "zext", self.typed(leaf), f"i{bits}")
        if divisor == 1:
            return index
        return self.call("cute.assume", index, result=f"!cute.i{bits}<divby {divisor}>")

    def _assume_natural(self, value: IntTuple) -> None:
        """The compiler splits an index with signed divisions, which cost more unless it knows the signs."""
        for leaf in runtime_leaves(value):
            if leaf.is_signed and leaf.low >= 0 and leaf.constant is None:
                name, kind = self.typed(leaf)
                natural = self.assign(f'llvm.icmp "sge" {name}, {self.integer(0, leaf.bits)} : {kind}')
                self.line(f"llvm.intr.assume {natural} : i1")

    def int_tuple(self, kind: str, value: IntTuple, wide: bool = False) -> Typed:
        """A shape, stride, coord or int_tuple."""
        leaves = [self._index(leaf, wide) for leaf in runtime_leaves(value)]
        return self.call(f"cute.make_{kind}", *leaves, result=f'!cute.{kind}<"{tuple_text(value, wide)}">')

    def static_layout(self, text: str) -> Typed:
        kind = f'!cute.layout<"{text}">'
        return Typed(self.once(f"cute.static : {kind}"), kind)

    def _layout(self, layout: Layout, wide: bool) -> str:
        if not runtime_leaves(layout):
            return self.static_layout(layout_text(layout)).name
        shape, stride = self.int_tuple("shape", layout.shape, wide), self.int_tuple("stride", layout.stride, wide)
        return self.assign(
            f'cute.make_layout({shape.name}, {stride.name}) : !cute.layout<"{layout_text(layout, wide)}">'
        )

    def _make_view(self, pointer: str, view: View, layout: Layout) -> Typed:
        kind = f'!cute.memref<{memory_of(view)}, "{layout_text(layout, _is_wide(view))}">'
        return Typed(self.assign(f"cute.make_view({pointer}, {self._layout(layout, _is_wide(view))}) : {kind}"), kind)

    def from_pointer(self, view: View, layout: Layout, offset: Any) -> Typed:
        """A memref at `offset` from the view's pointer, which must be as aligned as the view."""
        pointer = self.relabel(self.advanced(view.pointer, offset), f"!cute.ptr<{memory_of(view)}>")
        return self._make_view(pointer.name, view, layout)

    def memref(self, view: View) -> Typed:
        return self._memrefs.get(view.id) or self.from_pointer(view, view.layout, view.offset)

    def with_layout(self, view: View, layout: Layout) -> Typed:
        """The view's first element, through another layout."""
        memref = self.memref(view)
        if memref_parts(memref.type)[1] == layout_text(layout) and not runtime_leaves(layout):
            return memref
        return self._make_view(self.assign(f"cute.get_iter({memref.name}) : {memref.type}"), view, layout)

    def _coordinate(self, view: View, coord: IntTuple) -> Typed:
        def visit(digit: IntTuple, shape: IntTuple) -> IntTuple:
            if isinstance(digit, tuple):
                return tuple(map(visit, digit, shape))
            if digit is not None and len(cl.leaves(shape)) > 1:
                self._assume_natural((digit, shape))
            overflows = type(digit) is int and digit != 0 and _is_wide(view)
            return constant(digit, Int64) if overflows else digit

        return self.int_tuple("coord", visit(coord, view.layout.shape), _is_wide(view))

    def _agreed_type(self, view: View, op: str, *operands: Typed) -> str | None:
        inferred = result_type(op, *(operand.type for operand in operands))
        return inferred if inferred and spelling.describes(inferred, view, _is_wide(view)) else None

    def op_view(self, op: Op) -> None:
        self._memrefs[op.results[0].id] = self.memref(op.results[0])

    def _transformed(self, parent: View, view: View, operation: str, tiler: Any) -> Typed | None:
        if operation not in (*_DIVIDES, "composition") or tiler is None or runtime_leaves(tiler):
            return None
        if runtime_leaves(parent.layout) and not _divides_single_modes(parent.layout, tiler):
            return None
        name, source, text = f"cute.{operation}", self.memref(parent), spelling.tiler_text(tiler)
        by_mode = isinstance(tiler, tuple)
        kind = self._agreed_type(view, name, source, Typed("", f'!cute.{"tile" if by_mode else "layout"}<"{text}">'))
        if kind is None:
            return None
        tile = self.call("cute.make_tile", result=f'!cute.tile<"{text}">') if by_mode else self.static_layout(text)
        return (
            self.inferred(name, source, tile, kind)
            if operation in _DIVIDES
            else self.call(name, source, tile, result=kind)
        )

    def op_transform(self, op: Op) -> None:
        parent, view = op.operands[0], op.results[0]
        theirs = self._transformed(parent, view, op.attrs["operation"], op.attrs["argument"])
        self._memrefs[view.id] = theirs or self.with_layout(parent, view.layout)

    def op_slice(self, op: Op) -> None:
        parent, view = op.operands[0], op.results[0]
        source, coord = self.memref(parent), self._coordinate(parent, op.attrs["coord"])
        kind = self._agreed_type(view, "cute.slice", source, coord)
        self._memrefs[view.id] = self.inferred("cute.slice", source, coord, kind) if kind else self.memref(view)

    def _staging(self, view: View, layout: Layout) -> tuple[Typed, Typed, str]:
        """The atom that makes one access, registers for all of them, and the type of their contents."""
        element, bits = stored(view.dtype), layout.shape[0] * storage_bits(view.dtype)
        atom = self.call("cute.make_atom", result=f"!cute_nvgpu.atom.universal_copy<{element}, {bits} b>")
        memory = spelling.memory(view.dtype, Space.REGISTER, bits // 8)
        kind = f'!cute.memref<{memory}, "{layout_text(Layout(layout.shape))}">'
        registers = Typed(self.at_entry(f"cute.memref.alloca() : {kind}"), kind)
        return atom, registers, f"vector<{cl.size(layout)}x{element}>"

    def _loaded(self, view: View, name: str) -> str:
        return self.assign(f'llvm.icmp "ne" {name}, {self.integer(0, 8)} : i8') if view.dtype is Bool else name

    def _to_store(self, view: View, value: Scalar) -> Typed:
        return self.cast("zext", self.typed(value), stored(view.dtype))

    def op_load(self, op: Op) -> Sequence[str]:
        view = op.operands[0]
        layout, indices = _by_access(view)
        atom, registers, vector_type = self._staging(view, layout)
        self.statement("cute.copy", atom, self.with_layout(view, layout), registers)
        vector = self.call("cute.memref.load_vec", registers, result=vector_type)
        values = [self._loaded(view, self.extract(vector, index)) for index in range(cl.size(layout))]
        return [values[index] for index in indices]

    def op_store(self, op: Op) -> None:
        view = op.operands[0]
        layout, indices = _by_access(view)
        atom, registers, vector_type = self._staging(view, layout)
        last = dict(zip(indices, op.operands[1:], strict=True))
        vector = self.pack([self._to_store(view, last[index]).name for index in sorted(last)], vector_type)
        self.statement("cute.memref.store_vec", Typed(vector, vector_type), registers, suffix=" -> ()")
        self.statement("cute.copy", atom, registers, self.with_layout(view, layout))

    def _element(self, op: Op) -> tuple[Typed, Typed]:
        return self.memref(op.operands[0]), self._coordinate(op.operands[0], op.attrs["coord"])

    def op_load_element(self, op: Op) -> str:
        view = op.operands[0]
        return self._loaded(view, self.call("cute.memref.load", *self._element(op), result=stored(view.dtype)).name)

    def op_store_element(self, op: Op) -> None:
        self.statement("cute.memref.store", *self._element(op), self._to_store(*op.operands[:2]), suffix=" -> ()")
