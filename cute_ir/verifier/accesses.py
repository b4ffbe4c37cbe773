"""Each thread's addresses lie inside their allocation, and are aligned and laid out as the instruction needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import cute_layout as cl
from cute_layout.arrays import offsets_at
from cute_layout.proofs.copies import table_vectors
from cute_layout.proofs.mappings import first_repeat

from ..errors import KernelError
from ..ir.core import Op
from ..ir.memory import Pointer, Space
from ..ir.views import View, runtime_leaves
from ..types.dtypes import storage_bits
from .facts import WARP, Mask
from .outline import INLINE
from .paths import Visit, proven
from .signals import pointer_behind, use_of
from .walker import Run

_NOT_ACCESSES = ("view", "transform", "slice", "advance", "alias", "address", "set", "team_copy")


def _pointer(memory: View | Pointer) -> Pointer:
    return memory.pointer if isinstance(memory, View) else memory


def _accessed(op: Op) -> list[View | Pointer]:
    """The op's operands that may go wrong: in an allocation of known size, or not known to be aligned."""
    if op.name in _NOT_ACCESSES or (op.name == "instruction" and op.attrs["instruction"].name == INLINE):
        return []
    operands = map(pointer_behind, op.operands) if op.name == "instruction" else op.operands
    return [
        memory
        for memory in operands
        if isinstance(memory, Pointer) or (isinstance(memory, View) and cl.is_static(memory.layout))
        if _pointer(memory).space in (Space.SHARED, Space.REGISTER)
        or _pointer(memory).alignment * 8 < memory.dtype.bits
        if not (isinstance(memory, View) and memory.space is Space.REGISTER and _is_own_allocation(op, memory))
    ]


def _is_own_allocation(op: Op, view: View) -> bool:
    """Whether a view of registers starts at its allocation and fits it, as nearly all do."""
    made = view.pointer.op
    if made is None or made.name != "allocate" or runtime_leaves((op.attrs.get("coord"), view.offset)):
        return False
    least, most = _reach(view.layout)
    return bool(least + view.offset >= 0 and most + view.offset < made.attrs["count"])


def watch(op: Op) -> Sequence[Any] | None:
    memories = _accessed(op)
    offsets = tuple(memory.offset for memory in memories if isinstance(memory, View))
    return [*map(_pointer, memories), *runtime_leaves((offsets, op.attrs.get("coord")))] if memories else None


def _reach(layout: cl.Layout) -> tuple[int, int]:
    """The least and the greatest offset."""
    steps = [(n - 1) * d for n, d in zip(cl.leaves(layout.shape), cl.leaves(layout.stride), strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)


def _integer(visit: Visit, number: Any) -> Any:
    return np.int64(number if type(number) is int else visit[number].values)


def _offset_of(visit: Visit, coord: Any, layout: cl.Layout) -> Any:
    if isinstance(coord, tuple):
        return sum(_offset_of(visit, digit, mode) for digit, mode in zip(coord, layout, strict=True))
    return offsets_at(layout, np.atleast_1d(_integer(visit, coord)))


def _span(visit: Visit, memory: View | Pointer) -> tuple[Any, Any] | None:
    """For each thread, the first bit that it touches and the one past its last, before any swizzle."""
    op, bits = visit.op, storage_bits(memory.dtype)
    offset, coord = (memory.offset, op.attrs.get("coord")) if isinstance(memory, View) else (0, None)
    if any(visit[value].among(visit.threads) is None for value in (_pointer(memory), *runtime_leaves((offset, coord)))):
        return None
    if not isinstance(memory, View):
        moved = op.results[0] if op.name == "read" else op.operands[1] if op.name == "write" else None
        first = op.attrs.get("offset", 0)
        last = first + getattr(moved, "count", 1) - 1
    elif not cl.size(memory.layout):
        return None
    elif coord is not None:
        first = last = _offset_of(visit, coord, memory.layout)
    else:
        first, last = _reach(memory.layout)
        last += max((start for start, _ in getattr(op.attrs.get("atom"), "boxes", ())), default=0)
    base = 8 * visit[_pointer(memory)].values + _integer(visit, offset) * bits
    return base + first * bits, base + (last + 1) * bits


def _base_alignment(pointer: Pointer) -> int:
    while pointer.op is not None and pointer.op.name in ("advance", "alias"):
        pointer = pointer.op.operands[0]
    return pointer.alignment


def _example(visit: Visit, wrong: Any, *arrays: Any) -> tuple[Any, ...]:
    """The first thread that is wrong, in words, and its entry of each array."""
    at = np.unravel_index((visit.threads & wrong).argmax(), visit.threads.shape)
    return f"thread {at[1]}", *(int(np.broadcast_to(array, visit.threads.shape)[at]) for array in arrays)


def _placement_fault(visit: Visit, memory: View | Pointer, first: Any, end: Any) -> str | None:
    pointer, bits = _pointer(memory), storage_bits(memory.dtype)
    use = use_of(visit.op)
    if use and use.barrier is memory and visit.fails(first % math.gcd(64, 8 * _base_alignment(pointer)) != 0):
        return f"an mbarrier lies at a multiple of 8 bytes, but this one in `{pointer.origin}` does not"
    size = pointer.origin.size_bytes
    if size is not None and visit.fails(outside := (first < 0) | (end > 8 * size)):
        who, element = _example(visit, outside, np.where(first < 0, first, end - bits) // bits)
        return f"{who} reaches element {element} of `{pointer.origin}`, which has {8 * size // bits}"
    if pointer.alignment * 8 < bits and visit.fails(
        astray := first % math.gcd(bits, 8 * _base_alignment(pointer)) != 0
    ):
        who, byte = _example(visit, astray, first // 8)
        return (
            f"{who} reaches a {memory.dtype} at byte {byte} of `{pointer.origin}`, which is no multiple of {bits // 8}"
        )
    return None


def _vector_fault(visit: Visit, view: View) -> str | None:
    """For ldmatrix, stmatrix and cp.async, on the addresses that the threads really have."""
    atom, bits = visit.op.attrs["atom"], storage_bits(view.dtype)
    threads: Mask = visit.threads & (np.arange(len(visit.threads)) == visit.threads.any(axis=1).argmax())[:, None]
    start = np.broadcast_to(8 * visit[view.pointer].values // bits + _integer(visit, view.offset), threads.shape)
    table = start[threads][:, None] + cl.offsets(view.layout).ravel(order="F")
    if view.swizzle:
        table = view.swizzle.on_elements(bits)(table)
    if not (vectors := table_vectors(table, cl.size(view.layout[0]))):
        return f"{atom.name} needs contiguous, aligned vectors in `{view.pointer.origin}`, but {vectors}"
    if getattr(atom, "store", False):
        lanes = np.flatnonzero(threads.any(axis=0))
        naming = lanes % WARP < 8 * atom.count
        rows = table[naming, :: cl.size(view.layout[0])]
        if repeat := first_repeat(rows.ravel()):
            later, earlier = (lanes[naming][index // rows.shape[1]] for index in repeat)
            return (
                f"in this stmatrix, threads {earlier} and {later} both write the row at element "
                f"{rows.ravel()[repeat[0]]} of `{view.pointer.origin}`"
            )
    return None


def check_accesses(run: Run) -> None:
    accessed = {op: _accessed(op) for op in {visit.op for visit in run.visits}}
    faults: dict[Any, str | None] = {}
    proved: set[Op] = set()

    def find_fault(visit: Visit) -> str | None:
        for memory in accessed[visit.op]:
            if span := _span(visit, memory):
                if fault := _placement_fault(visit, memory, *span):
                    return fault
                in_vectors = visit.op.name in ("copy", "copy_async") and memory.space is Space.SHARED
                if in_vectors and isinstance(memory, View) and visit.exact and visit.op not in proved:
                    proved.add(visit.op)
                    if fault := _vector_fault(visit, memory):
                        return fault
        return None

    def fault(visit: Visit) -> str | None:
        key = visit.op, id(visit.threads), visit.exact, *map(id, visit.facts.values())
        if key not in faults:
            faults[key] = find_fault(visit)
        return faults[key]

    for visit in proven((visit for visit in run.visits if accessed[visit.op]), fault):
        raise KernelError(str(fault(visit)), visit.op.source, "Check the index, the layout and the allocation's size.")
