"""Which bits of which register tensor each op reads and writes, through any views and recasts.

A set of a tensor's bits is an integer with one bit for every four, as that is the narrowest element:
`r[1]` of a Float16 tensor is 0b1111_0000.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import cute_layout as cl

from ..ir.core import Module, Op, walk
from ..ir.memory import Origin, Pointer, Space
from ..ir.views import View, runtime_leaves
from ..types.dtypes import Scalar, storage_bits

NIBBLE = 4
LOADS = ("load", "load_element", "read")
STORES = ("store", "store_element", "write")
_COPIES = ("copy", "tmem_copy")  # the destination comes first
_ONLY_ADDRESSING = ("view", "transform", "slice", "advance", "alias", "set", "team_copy")


class Access(NamedTuple):
    """`starts` has each element's first bit, or is None if a run-time value decides. `mask` is all it may touch."""

    memory: View | Pointer
    origin: Origin
    bits: int
    starts: tuple[int, ...] | None
    mask: int

    def masks(self, count: int) -> list[int]:
        """What each of the op's `count` values may touch."""
        if self.starts is None or len(self.starts) != count:
            return [self.mask] * count
        return [(1 << self.bits // NIBBLE) - 1 << start // NIBBLE for start in self.starts]


def whole(origin: Origin) -> int:
    return (1 << (origin.size_bytes or 0) * 8 // NIBBLE) - 1


def pointer_of(memory: View | Pointer) -> Pointer:
    return memory.pointer if isinstance(memory, View) else memory


def raw_elements(op: Op) -> range:
    """Those that a `read` or a `write` moves, counted from its pointer."""
    moved = op.results[0] if op.name == "read" else op.operands[1]
    return range(op.attrs["offset"], op.attrs["offset"] + getattr(moved, "count", 1))


def _constant_start(pointer: Pointer) -> int | None:
    """In bits from its allocation."""
    start = 0
    while (op := pointer.op) is not None and op.name in ("advance", "alias"):
        if len(op.operands) > 1:  # an alias has the half of a byte there
            if op.operands[1].constant is None:
                return None
            start += op.operands[1].constant * storage_bits(pointer.dtype)
        pointer = op.operands[0]
    return start if op is not None and op.name == "allocate" else None


@functools.lru_cache(maxsize=1024)
def _offsets(layout: cl.Layout) -> tuple[int, ...]:
    return tuple(cl.offsets(layout).ravel(order="F").tolist()) if cl.size(layout) else ()


@functools.lru_cache(maxsize=1024)
def _placed(first: int, elements: tuple[int, ...], bits: int) -> tuple[tuple[int, ...], int] | None:
    starts = tuple(first + element * bits for element in elements)
    if starts and not 0 <= min(starts) <= max(starts) < 1 << 32:
        return None
    return starts, sum((1 << bits // NIBBLE) - 1 << start // NIBBLE for start in set(starts))


def _constant_elements(op: Op, memory: View | Pointer) -> tuple[int, ...] | None:
    if isinstance(memory, Pointer):
        return tuple(raw_elements(op))
    coord = op.attrs.get("coord")
    if runtime_leaves((memory.offset, memory.layout, coord)):
        return None
    elements = _offsets(memory.layout) if coord is None else (memory.layout(coord),)
    if memory.swizzle is None:
        return elements
    swizzle = memory.swizzle.on_elements(storage_bits(memory.dtype))
    return tuple(swizzle(memory.offset + element) for element in elements)


def _access(op: Op, memory: View | Pointer) -> Access:
    pointer, bits = pointer_of(memory), storage_bits(memory.dtype)
    first, elements, everything = _constant_start(pointer), _constant_elements(op, memory), whole(pointer.origin)
    placed = None if first is None or elements is None else _placed(first, elements, bits)
    if placed is None or placed[1] > everything:
        return Access(memory, pointer.origin, bits, None, everything)
    return Access(memory, pointer.origin, bits, *placed)


class RegisterAccesses:
    """An op's reads come before its write. A tensor is left out if its address goes where no op tells what happens."""

    def __init__(self, module: Module) -> None:
        self.allocations: dict[Origin, Op] = {}
        self.reads: dict[Op, list[Access]] = {}
        self.writes: dict[Op, Access] = {}
        self.last_use: dict[Origin, Op] = {}
        found: list[tuple[Op, int, View | Pointer]] = []
        escaped: set[Origin] = set()
        for op in walk(module.body):
            if op.name == "allocate" and op.results[0].space is Space.REGISTER:
                self.allocations[op.results[0].origin] = self.last_use[op.results[0].origin] = op
            if op.name not in _ONLY_ADDRESSING:
                for position, memory in enumerate(op.operands[:1] if op.name in STORES else op.operands):
                    if isinstance(memory, View | Pointer) and memory.space is Space.REGISTER:
                        if op.name in (*LOADS, *STORES, *_COPIES, "gemm"):
                            found.append((op, position, memory))
                        else:
                            escaped.add(pointer_of(memory).origin)
        self.allocations = {origin: op for origin, op in self.allocations.items() if origin not in escaped}
        for op, position, memory in found:
            if pointer_of(memory).origin in self.allocations:
                self._add(op, position, _access(op, memory))
        wanted = {read.origin for op, reads in self.reads.items() for read in reads if read is not self.writes.get(op)}
        for op, write in self.writes.items():
            if op.name == "gemm" and write.origin not in wanted:  # a product that nothing reads uses nothing
                self.reads.pop(op, None)

    def _add(self, op: Op, position: int, access: Access) -> None:
        self.last_use[access.origin] = op
        writes = position == 0 and op.name not in LOADS
        if writes:
            self.writes[op] = access
        # Through a bare pointer, half a byte is written by reading the other half.
        if op.name == "read" and self.allocations[access.origin].results[0].dtype.bits == NIBBLE:
            return
        if not writes or (op.name == "gemm" and (op.operands[3].constant != 0 or "widths" in op.attrs)):
            self.reads.setdefault(op, []).append(access)

    def condition(self, op: Op, read: Access) -> Scalar | None:
        """The run-time flag without which the op does not make this read."""
        flag = (
            op.operands[3] if op.name == "gemm" and read is self.writes.get(op) and "widths" not in op.attrs else None
        )
        return None if flag is None or flag.constant is not None else flag
