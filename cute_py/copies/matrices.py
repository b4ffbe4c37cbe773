"""ldmatrix and stmatrix between a tile in shared memory and the threads that hold it by a thread-value layout."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import ctm_py as ctm
import cute_layout as cl
from ctm_py import Index
from cute_ir.atoms.warps import MatrixCopyAtom
from cute_ir.ir import tensor_ops
from cute_layout import Layout

from ..tensor.allocation import register_tensor
from ..tensor.fragment import Fragment
from ..tensor.tensor import Tensor, TensorMut


@functools.cache
def _rows_by_lane(atom: MatrixCopyAtom, holders: Layout, bits: int) -> Layout:
    """((lane, its row), (warp, instruction)) to an index into the tile."""
    registers, memory = (
        cl.recast(layout, atom.element_bits, bits) for layout in (atom.register_layout, atom.memory_layout)
    )
    if bits == 32:  # a recast leaves extents of 1 behind
        registers, memory = (cl.make_layout(*map(cl.coalesce, layout)) for layout in (registers, memory))
    by_instruction = cl.zipped_divide(holders, (atom.threads, atom.count * 32 // bits))
    rows: Layout = cl.composition(by_instruction, (cl.composition(cl.right_inverse(registers), memory), None))
    return rows


def _plan(
    tile: Tensor, holders: Layout, thread: Any, store: bool, transposes_bytes: bool = False
) -> tuple[MatrixCopyAtom, Tensor] | None:
    """The widest atom that the layouts allow, and the rows that this thread addresses."""
    bits, threads = tile.dtype.bits, cl.size(holders[0])
    words, rest = divmod(cl.size(holders[1]) * bits, 32)
    if tile.space != "shared" or bits not in (4, 8, 16, 32) or rest or threads % ctm.warp.SIZE:
        return None
    may_transpose = bits == 16 or (bits == 8 and transposes_bytes)
    transpose = may_transpose and not _is_one(cl.composition(tile.layout, holders)(0, 1))
    element_bits = bits if transpose else 16
    counts = [count for count in ((4, 2) if element_bits == 8 and not store else (4, 2, 1)) if words % count == 0]
    for atom in (MatrixCopyAtom(store, count, transpose, element_bits=element_bits) for count in counts):
        try:
            rows = tile.compose(_rows_by_lane(atom, holders, bits))
        except cl.LayoutError:
            continue
        mine = rows.slice(((thread % atom.threads, None), (thread // atom.threads, None)))
        if tensor_ops.has_matrix_rows(mine._view):
            return atom, mine
    return None


def _is_one(offset: Any) -> bool:
    return type(offset) is int and offset == 1


def _transfer(atom: MatrixCopyAtom, rows: Tensor, registers: TensorMut) -> None:
    each = atom.count * 32 // rows.dtype.bits
    pair = rows, registers.reshape((each, registers.size // each))
    rows._accessed()
    shared, held = (side._view if side.dtype.bits == 16 else _as_halves(side)._view for side in pair)
    tensor_ops.copy(atom, *((held, shared) if atom.store else (shared, held)))


def _as_halves(tensor: Tensor) -> Tensor:
    first, rest = tensor.layout
    return tensor._regrouped(lambda _: cl.make_layout(Layout(cl.size(first), 1), rest)).recast(ctm.Uint16)


def _required_plan(tile: Tensor, holders: Layout, thread: Any, store: bool) -> tuple[MatrixCopyAtom, Tensor]:
    plan = _plan(tile, holders, thread, store, transposes_bytes=True)
    if plan is None:
        raise ctm.KernelError(
            f"{MatrixCopyAtom(store).name} cannot move {tile} as the thread-value layout {holders}",
            remedy="It needs whole warps, and shared memory in which four lanes hold an aligned row of 16 bytes, or "
            "eight a column of 16-bit elements, or on Blackwell of bytes as an MMA holds them.",
        )
    return plan


def store_matrix(tile: Tensor, values: Fragment, holders: Layout, thread: Index) -> None:
    """stmatrix. `holders` maps (thread, value) to an index into the tile. Whole warps call it."""
    _store(*_required_plan(tile, holders, thread, store=True), values, holders)


def _store(atom: MatrixCopyAtom, rows: Tensor, values: Any, holders: Layout) -> None:
    rows._check_writable()
    registers = register_tensor(rows.dtype, holders.shape[1], name=atom.name)
    registers.store(values)
    _transfer(atom, rows, registers)


def load_matrix(tile: Tensor, holders: Layout, thread: Index, *, padded_bits: int | None = None) -> Fragment:
    """ldmatrix: this thread's values of the tile. Whole warps call it.

    With `padded_bits`, the tile is as `tma_load` pads it, and each value arrives in the low bits of its own byte.
    """
    if padded_bits is not None and tile.dtype.bits != 8:
        raise ctm.KernelError(f"a padded tile has a byte for each value, and so cannot hold {tile.dtype}")
    atom, rows = _required_plan(tile, holders, thread, store=False)
    registers = register_tensor(tile.dtype, holders.shape[1], name="ldmatrix")
    _transfer(dataclasses.replace(atom, padded_bits=padded_bits), rows, registers)
    return registers.load()


def held_part(tile: Any, holders: Layout, thread: Index) -> Any:
    """A thread's elements of a tile, in the shape of the layout's values."""
    held = tile.compose(holders)
    return held.slice((thread, held._keep_all(1)))


def load_held(tile: Tensor, holders: Layout, thread: Index, registers: TensorMut) -> None:
    """By ldmatrix where the layouts and the target allow, else by ordinary loads, clipped in global memory."""
    plan = _plan(tile, holders, thread, store=False) if tile.dtype is registers.dtype else None
    if plan and ctm.target() in plan[0].targets:
        _transfer(*plan, registers)
    else:
        part = held_part(tile, holders, thread)
        registers.store(part.load(part.in_bounds() if tile.space == "global" else None))


def store_held(tile: TensorMut, holders: Layout, thread: Index, values: Fragment) -> None:
    """By stmatrix where the layouts and the target allow, else by ordinary stores, clipped in global memory."""
    plan = _plan(tile, holders, thread, store=True)
    if plan and ctm.target() in plan[0].targets:
        _store(*plan, values, holders)
    else:
        part = held_part(tile, holders, thread)
        part.store(values, part.in_bounds() if tile.space == "global" else None)
