"""mma.sync and wgmma as `cute.gemm`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cute_layout as cl
from cute_ir.atoms.descriptors import describe_operand
from cute_ir.atoms.tcgen05 import is_sub_byte
from cute_ir.ir.core import Op
from cute_ir.ir.memory import Space
from cute_ir.ir.vectors import leading_width
from cute_ir.ir.views import View, runtime_leaves
from cute_ir.types.dtypes import storage_bits
from cute_layout import Layout

from .compiler import result_type
from .spelling import Typed, layout_text, memory_of, stored

if TYPE_CHECKING:
    from .atoms import AtomPrinter

_OPERAND_TYPES = {"e4m3": "f8E4M3FN", "e5m2": "f8E5M2", "f32": "tf32", "i8": "si8", "u8": "ui8", "ue8m0": "f8E8M0FNU"}


def is_fragment(view: View, values: int) -> bool:
    """The compiler takes each instruction's registers to be `values` neighbours, in whole words."""
    first, *rest = view.layout
    steps = [stride for mode in rest for stride in cl.leaves(cl.coalesce(mode).stride)]
    if runtime_leaves(view.layout) or cl.coalesce(first) != cl.coalesce(Layout(values, 1)):
        return False
    return view.alignment % 4 == 0 and all(step * storage_bits(view.dtype) % 32 == 0 for step in steps)


def _operand_type(view: View) -> str:
    return _OPERAND_TYPES.get(view.dtype.short_name) or stored(view.dtype)


def _operand_memory(view: View) -> str:
    return _operand_type(view) + memory_of(view).removeprefix(stored(view.dtype))


def _memref_type(view: View, layout: Layout) -> str:
    return f'!cute.memref<{_operand_memory(view)}, "{layout_text(layout)}">'


def _operand(printer: AtomPrinter, view: View, layout: Layout) -> Typed:
    """A or B, in the element type by which the atom knows it."""
    if _operand_type(view) == stored(view.dtype):
        return printer.with_layout(view, layout)
    return _retyped(printer, view, _operand_type(view), layout)


def _by_step(view: View, holders: Layout) -> Layout:
    """A fragment's layout, with one instruction's values shaped as in the atom."""
    return cl.make_layout(Layout(holders.shape[1]), *list(view.layout)[1:])


def _types(op: Op, family: str, before: str = "", after: str = "") -> tuple[str, str]:
    """Of the atom, and of the tiled MMA that holds just it."""
    factors = map(_operand_type, op.operands[1:3])
    shape, elements = (
        "x".join(map(str, op.attrs["atom"].shape_mnk)),
        ", ".join((*factors, stored(op.operands[0].dtype))),
    )
    return _with_tiled(f"!cute_nvgpu.{family}.mma<{shape}, {before}elem_type = ({elements}){after}>")


def _with_tiled(kind: str) -> tuple[str, str]:
    return kind, f'!cute.tiled_mma<{kind}, atom_layout_MNK = <"(1,1,1):(0,0,0)">>'


def _tiled_mma(printer: AtomPrinter, types: tuple[str, str], *fields: Typed) -> Typed:
    atom = printer.call("cute.make_atom", *fields, result=types[0])
    return Typed(printer.assign(f"cute.make_tiled_mma({atom.name}) : {types[1]}"), types[1])


def accepts_mma_sync(printer: AtomPrinter, op: Op) -> bool:
    """The dialect has no product of signed by unsigned integers, and none of fp6 or of fp4 in a byte of its own."""
    atom = op.attrs["atom"]
    fragments = all(is_fragment(view, cl.size(view.layout[0])) for view in op.operands[:3])
    scales = all(
        not runtime_leaves(view.layout) and leading_width(view) % atom.scales_per_row == 0 for view in op.operands[4:]
    )
    padded = any(dtype.bits == 8 and is_sub_byte(dtype) for dtype in (atom.dtype, atom.b_dtype))
    return fragments and scales and not padded and atom.dtype.is_signed == atom.b_dtype.is_signed


def _retyped(printer: AtomPrinter, view: View, element: str, layout: Layout) -> Typed:
    memory = element + memory_of(view).removeprefix(stored(view.dtype))
    pointer = printer.relabel(printer.advanced(view.pointer, view.offset), f"!cute.ptr<{memory}>")
    kind, shape = f'!cute.memref<{memory}, "{layout_text(layout)}">', printer.static_layout(layout_text(layout))
    return Typed(printer.assign(f"cute.make_view({pointer.name}, {shape.name}) : {kind}"), kind)


def _print_scaled(printer: AtomPrinter, op: Op, sums: Typed) -> None:
    """The dialect has a scale for every element, with the stride 0 within a block."""
    (_, a, b, _, *scales), atom = op.operands, op.attrs["atom"]
    per_byte, scale_type = 8 // atom.dtype.bits, _operand_type(scales[0])
    elements = ["f4E2M1FN" if per_byte == 2 else _operand_type(view) for view in (a, b)]
    kind = (
        f"!cute_nvgpu.SM120.mma_bs<16x8x{atom.k}, vec_size = {atom.scaling.block}, "
        f"elem_type = ({', '.join(elements)}, f32), sf_type = {scale_type}, use_sf_layout_TV = false>"
    )
    mma, blocks = _tiled_mma(printer, _with_tiled(kind)), Layout((atom.scaling.block, atom.scales_per_row), (0, 1))
    pairs = []
    for view, factors, element, holders in zip((a, b), scales, elements, (atom.a_layout, atom.b_layout), strict=True):
        steps = (
            Layout(mode.shape, cl.map_leaves(lambda n: n * per_byte, mode.stride)) for mode in list(view.layout)[1:]
        )
        values = _retyped(printer, view, element, cl.make_layout(Layout(holders.shape[1]), *steps))
        spread = _retyped(printer, factors, scale_type, cl.make_layout(blocks, *list(factors.layout)[1:]))
        pairs.append(Typed(f"[{values.name}, {spread.name}]", f"[{values.type}, {spread.type}]"))
    printer.statement("cute.gemm", mma, sums, *pairs, sums)


def print_mma_sync(printer: AtomPrinter, op: Op) -> None:
    (c, a, b, accumulate), atom = op.operands[:4], op.attrs["atom"]
    sums = printer.with_layout(c, _by_step(c, atom.c_layout))
    if accumulate.constant != 1:  # the atom always adds
        vector = f"vector<{c.static_size}x{stored(c.dtype)}>"
        start = printer.once(f"llvm.mlir.zero : {vector}")
        if accumulate.constant is None:
            old = printer.call("cute.memref.load_vec", sums, result=vector).name
            start = printer.assign(f"llvm.select {printer.name(accumulate)}, {old}, {start} : i1, {vector}")
        printer.statement("cute.memref.store_vec", Typed(start, vector), sums, suffix=" -> ()")
    if atom.scaling:
        return _print_scaled(printer, op, sums)
    overflow = "" if atom.dtype.is_float else ", int_overflow = <wrapped>"
    mma = _tiled_mma(printer, _types(op, "sm89" if atom.dtype.is_narrow else "sm80", after=overflow))
    factors = _operand(printer, a, _by_step(a, atom.a_layout)), _operand(printer, b, _by_step(b, atom.b_layout))
    printer.statement("cute.gemm", mma, sums, *factors, sums)


def _wgmma_types(op: Op) -> tuple[str, str]:
    majors = ", ".join(
        "k"
        if view.space is Space.REGISTER or describe_operand(view.layout[0], view.swizzle, view.dtype.bits).k_major
        else "mn"
        for view in op.operands[1:3]
    )
    source = "rs" if op.attrs["atom"].a_in_registers else "ss"
    return _types(op, "sm90", f"ab_major = ({majors}), ", f", frag_kind = {source}")


def _descriptors_type(mma_type: str, operand: int, view: View) -> str | None:
    """The type of the descriptors that the compiler derives for A (0) or B (1); None if it finds none."""
    memref = _memref_type(view, view.layout)
    return result_type("cute.mma.make_fragment", mma_type, memref, operand_id=f"{operand} : i32")


def accepts_wgmma(printer: AtomPrinter, op: Op) -> bool:
    return "widths" not in op.attrs and all(
        is_fragment(view, cl.size(view.layout[0]))
        if view.space is Space.REGISTER
        else not runtime_leaves(view.layout) and _descriptors_type(_wgmma_types(op)[1], position - 1, view) is not None
        for position, view in enumerate(op.operands[:3])
    )


def print_wgmma(printer: AtomPrinter, op: Op) -> None:
    (c, a, b, accumulate), atom = op.operands, op.attrs["atom"]
    mma = _tiled_mma(printer, _wgmma_types(op), Typed(printer.integer(1, 1), "i1"))

    def operand(index: int, view: View) -> Typed:
        if view.space is Space.REGISTER:
            return _operand(printer, view, _by_step(view, atom.a_layout))
        kind, tile = str(_descriptors_type(mma.type, index, view)), _operand(printer, view, view.layout)
        return printer.call(f"cute.mma.make_fragment {'AB'[index]} ", mma, tile, result=kind)

    sums, factors = printer.with_layout(c, _by_step(c, atom.c_layout)), (operand(0, a), operand(1, b))
    # The atom's flag holds for every step along K, and ours only for the first.
    for k in range(cl.size(a.layout[2])):
        step = mma if k else printer.with_field(mma, "accum_c", printer.typed(accumulate))
        printer.statement("cute.gemm", step, sums, *(printer.sliced(f, (None, None, k)) for f in factors), sums)
