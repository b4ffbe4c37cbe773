"""sm_100a's products and copies as `cute.gemm` and `cute.copy`.

The compiler gets layouts and base addresses alone. It derives the descriptors of the tiles and of the product, the
addresses in tensor memory, and which byte of a column holds the scales.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import cute_layout as cl
from cute_ir.atoms.tcgen05 import LANES, WARP_LANES, Tcgen05Atom, lane_stride
from cute_ir.ir.core import Op
from cute_ir.ir.memory import Space
from cute_ir.ir.tmem import base_of
from cute_ir.ir.views import View
from cute_ir.lowering.tcgen05 import is_transposed
from cute_ir.types.dtypes import DType
from cute_layout import Layout

from .compiler import result_type
from .spelling import Typed, layout_text, memory_of, stored

if TYPE_CHECKING:
    from .atoms import AtomPrinter

MMA_FIELDS = ("dtype", "m", "n", "accumulator", "blocks", "a_in_tmem", "b_dtype", "scaling", "saturate")

_ELEMENTS = {
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e5m2": "f8E5M2",
    "float8_e8m0fnu": "f8E8M0FNU",
    "float6_e2m3fn": "f6E2M3FN",
    "float6_e3m2fn": "f6E3M2FN",
    "float4_e2m1fn": "f4E2M1FN",
}
_FACTORS = {"float32": "tf32", "int8": "si8", "uint8": "ui8"}


def _element(dtype: DType) -> str:
    return _ELEMENTS.get(dtype.numpy.name) or stored(dtype)


def _tmem_pointer(printer: AtomPrinter, view: View, offset: int = 0, element: str = "") -> Typed:
    kind = f"!cute.ptr<{element or _element(view.dtype)}, tmem, align<16>>"
    base = printer.call("cute.assume", printer.typed(base_of(view)), result="!cute.i32<divby 16>")
    pointer = Typed(printer.assign(f"cute.inttoptr({base.name}) : {base.type} to {kind}"), kind)
    for step in (view.offset, offset):
        moved = printer.int_tuple("int_tuple", step)
        kind = str(result_type("cute.add_offset", pointer.type, moved.type))
        pointer = printer.call("cute.add_offset", pointer, moved, result=kind)
    return pointer


def _memref_type(pointer_type: str, layout: Layout) -> str:
    return f'!cute.memref<{pointer_type.removeprefix("!cute.ptr<")[:-1]}, "{layout_text(layout)}">'


def _memref(printer: AtomPrinter, pointer: Typed, layout: Layout) -> Typed:
    kind, shape = _memref_type(pointer.type, layout), printer.static_layout(layout_text(layout))
    return Typed(printer.assign(f"cute.make_view({pointer.name}, {shape.name}) : {kind}"), kind)


def _pointer_type(view: View, element: str) -> str:
    return f"!cute.ptr<{element},{memory_of(view).partition(',')[2]}>"


def _shared_memref(printer: AtomPrinter, view: View, element: str, layout: Layout) -> Typed:
    pointer = printer.relabel(printer.advanced(view.pointer, view.offset), _pointer_type(view, element))
    return _memref(printer, pointer, layout)


def _once(layout: Layout, modes: int = 1) -> Layout:
    """One instruction's tile, with modes of one step each."""
    return cl.make_layout(layout, *[Layout(1, 0)] * modes)


# Products


def _mma_types(op: Op) -> tuple[str, str]:
    """Of the atom, and of the tiled MMA that holds just it."""
    atom = op.attrs["atom"]
    majors = ", ".join("mn" if is_transposed(view) else "k" for view in op.operands[1:3])
    factors = ", ".join(_FACTORS.get(dtype.numpy.name) or _element(dtype) for dtype in atom.operand_types)
    sums = "si32" if atom.kind == "i8" else stored(atom.accumulator)
    common = (
        f"{'x'.join(map(str, atom.shape_mnk))}, num_cta = {atom.blocks}, ab_major = ({majors}), "
        f"elem_type = ({factors}, {sums})"
    )
    source = f"frag_kind = {'ts' if atom.a_in_tmem else 'ss'}"
    if atom.scaling:
        kind = f"mma_bs<{common}, sf_type = {_element(atom.scaling.dtype)}, {source}, vec_size = {atom.scaling.block}>"
    else:
        kind = f"mma<{common}, {source}, c_scale_exp = 0>"
    kind = f"!cute_nvgpu.sm100.{kind}"
    return kind, f'!cute.tiled_mma<{kind}, atom_layout_MNK = <"(1,1,1):(0,0,0)">>'


def _shared_operand(atom: Tcgen05Atom, view: View) -> tuple[str, Layout]:
    """The element type and the layout, which the dialect gives in elements of 4 bits where they are packed."""
    if atom.kind == "mxf4nvf4":
        return _element(atom.operand_types[0]), cl.downcast(view.layout, 2)
    return _element(view.dtype), view.layout


def _descriptors_type(op: Op, which: int) -> str | None:
    view = op.operands[1 + which]
    element, layout = _shared_operand(op.attrs["atom"], view)
    memref = _memref_type(_pointer_type(view, element), layout)
    return result_type("cute.mma.make_fragment", _mma_types(op)[1], memref, operand_id=f"{which} : i32")


def accepts_mma(printer: AtomPrinter, op: Op) -> bool:
    if op.attrs["atom"].kind == "i8" and not op.attrs["atom"].saturate:  # the dialect's atom always saturates
        return False
    return all(op.operands[1 + which].space is Space.TMEM or _descriptors_type(op, which) for which in (0, 1))


def print_mma(printer: AtomPrinter, op: Op) -> None:
    atom = op.attrs["atom"]
    c, a, b, accumulate, *scales = op.operands
    atom_type, mma_type = _mma_types(op)
    yes, no = (Typed(printer.integer(flag, 1), "i1") for flag in (1, 0))
    lanes = f"vector<{4 * atom.blocks}xi32>"
    no_lanes_masked = Typed(printer.once(f"llvm.mlir.constant(dense<0> : {lanes}) : {lanes}"), lanes)

    def tiled_mma(adds: Typed, m: int, n: int, k: int) -> Typed:
        starts = [_tmem_pointer(printer, view, view.layout(0, at, k)) for view, at in zip(scales, (m, n), strict=False)]
        made = printer.call("cute.make_atom", adds, no, no, *(starts or [no_lanes_masked]), result=atom_type)
        return Typed(printer.assign(f"cute.make_tiled_mma({made.name}) : {mma_type}"), mma_type)

    def operand(mma: Typed, which: int, view: View, row: int, k: int) -> Typed:
        if view.space is Space.TMEM:
            first_column = _tmem_pointer(printer, view, view.layout(0, row, k), "tf32" * (atom.kind == "tf32"))
            return _memref(printer, first_column, _once(atom.tmem_a_layout))
        tile, kind = _shared_memref(printer, view, *_shared_operand(atom, view)), str(_descriptors_type(op, which))
        descriptors = printer.call(f"cute.mma.make_fragment {'AB'[which]} ", mma, tile, result=kind)
        one = printer.sliced(descriptors, (None, row, k))
        kind = '!cute_nvgpu.smem_desc_view<!cute_nvgpu.smem_desc, "(1,1):(0,0)">'
        first = printer.assign(f"cute.get_iter({one.name}) : {one.type}")
        return Typed(
            printer.assign(f"cute.make_view({first}, {printer.static_layout('(1,1):(0,0)').name}) : {kind}"), kind
        )

    for k, m, n in itertools.product(*(range(cl.size(mode)) for mode in (a.layout[2], a.layout[1], b.layout[1]))):
        mma = tiled_mma(yes if k else printer.typed(accumulate), m, n, k)
        sums = _memref(printer, _tmem_pointer(printer, c, c.layout(0, m, n)), _once(atom.tmem_c_layout, 2))
        printer.statement("cute.gemm", mma, sums, operand(mma, 0, a, m, k), operand(mma, 1, b, n, k), sums)


# Copies


def accepts_any(printer: AtomPrinter, op: Op) -> bool:
    return True


def _derive(printer: AtomPrinter, op: str, *operands: Typed) -> Typed:
    name = f"cute_nvgpu.atom.{op}"
    return printer.call(name, *operands, result=str(result_type(name, *(operand.type for operand in operands))))


def _grouped(tile: Layout, view: View) -> Layout:
    """((one instruction, 1), (the view's instructions))."""
    return cl.make_layout(_once(tile), cl.make_layout(view.layout[1]))


def print_copy(printer: AtomPrinter, op: Op) -> None:
    atom = op.attrs["atom"]
    tile, registers = op.operands if atom.store else reversed(op.operands)
    lanes, bits = atom.pattern.partition("b")[0].split("x")
    packing = (", expand16b" if atom.store else ", pack16b") * atom.spread
    element = _element(tile.dtype)
    form = f"{'store' if atom.store else 'load'}<{element}, {lanes} DP, {bits} bit, x{atom.repeat}{packing}>"
    held = printer.relabel(printer.typed(registers.pointer), _pointer_type(registers, element))
    first, (row, _) = _tmem_pointer(printer, tile), tile.layout[0]
    sides = [_memref(printer, at, _grouped(view.layout[0], view)) for at, view in ((first, tile), (held, registers))]
    all_lanes = _memref(printer, first, cl.make_layout(Layout(LANES, lane_stride(tile.dtype)), row))
    made = printer.call("cute.make_atom", result=f"!cute_nvgpu.atom.tmem_{form}")
    made = _derive(printer, "make_tmem_copy", made, all_lanes)
    printer.statement("cute.copy", made, *(reversed(sides) if atom.store else sides))


def print_fill(printer: AtomPrinter, op: Op) -> None:
    atom, (destination, source) = op.attrs["atom"], op.operands
    element, copies = _element(source.dtype), LANES // atom.rows
    form = f"{element}, {atom.rows} DP, {atom.row_bytes * 8} bit, {atom.blocks} cta{', x4' * (copies > 1)}"
    made = printer.call("cute.make_atom", result=f"!cute_nvgpu.atom.s2t_copy<{form}>")

    def repeated(view: View, step: int) -> Layout:
        """The dialect spells out that each warp's lanes get a copy."""
        return _grouped(cl.make_layout(*view.layout[0], *[Layout(copies, step)] * (copies > 1)), view)

    tile = _shared_memref(printer, source, element, repeated(source, 0))
    descriptors = _derive(printer, "get_copy_s2t_smem_desc_view", made, tile)
    lanes = repeated(destination, WARP_LANES * lane_stride(source.dtype))
    printer.statement("cute.copy", made, descriptors, _memref(printer, _tmem_pointer(printer, destination), lanes))
