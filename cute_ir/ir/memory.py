"""Pointers, vectors, variables and allocations: the instruction level's way to reach memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

from ..errors import KernelError
from ..types.arithmetic import as_scalar, check, convert
from ..types.bits import Vector as Vector
from ..types.bits import code_of as code_of
from ..types.bits import from_code as from_code
from ..types.bits import pack as pack
from ..types.bits import reinterpret as reinterpret
from ..types.bits import scalar_or_vector
from ..types.bits import unpack as unpack
from ..types.dtypes import Bool, DType, Int32, Int64, Integer, Scalar, Uint8, Uint32, Uint64, as_dtype, storage_bits
from ..types.hints import DTypeLike, NumberLike
from .core import Module, builder, define, emit, walk
from .scopes import Scope, Scopes
from .spaces import Address
from .spaces import Space as Space


@dataclass(eq=False, frozen=True)
class Origin:
    """The argument or allocation that a pointer points into. `index_type` holds every offset within it."""

    name: str
    space: Space
    writable: bool = True
    index_type: DType = Int32
    size_bytes: int | None = None

    def __str__(self) -> str:
        return self.name


class Pointer(Address):
    """An address, which is a multiple of `alignment` bytes. `pointer[i]` is the element `i` places on.

    A pointer to 4-bit elements that may stand in the middle of a byte has the 0 or 1 that says so in `half`.
    """

    __slots__ = ("alignment", "dtype", "half", "origin")

    dtype: DType
    origin: Origin
    alignment: int
    half: Scalar | None

    @classmethod
    def unknown(cls, dtype: DType, origin: Origin, alignment: int) -> Pointer:
        pointer = cls.fresh()
        pointer.dtype, pointer.origin, pointer.alignment, pointer.half = dtype, origin, alignment, None
        return pointer

    @property
    def space(self) -> Space:
        return self.origin.space

    def alignment_at(self, offset_divisor: int) -> int:
        """The alignment after a step of some multiple of `offset_divisor` elements."""
        return max(math.gcd(8 * self.alignment, offset_divisor * storage_bits(self.dtype)) // 8, 1)

    def __add__(self, elements: SupportsIndex) -> Pointer:
        offset = as_index(elements, self.origin)
        if offset.constant == 0:
            return self
        if self.dtype.bits == 4:
            return self._advanced_by_halves(offset)
        return define(
            Pointer.unknown(self.dtype, self.origin, self.alignment_at(offset.divisor)), "advance", self, offset
        )

    def _advanced_by_halves(self, offset: Scalar) -> Pointer:
        halves = offset if self.half is None else offset + self.half
        byte: Pointer = _bytes_at(self) + (halves >> 1)
        if halves.divisor % 2 == 0:
            return byte.recast(self.dtype)
        pointer = Pointer.unknown(self.dtype, self.origin, 1)
        pointer.half = halves & 1
        return define(pointer, "alias", byte, pointer.half)

    def __getitem__(self, index: SupportsIndex) -> Scalar:
        return read(self + index)[0]

    def __setitem__(self, index: SupportsIndex, value: NumberLike) -> None:
        write(self + index, [convert(value, self.dtype)])

    __iter__ = None

    def check_whole_byte(self) -> None:
        if self.half is not None:
            raise KernelError(
                f"this may start in the middle of a byte of `{self.origin}`",
                remedy="Step through 4-bit elements by multiples of 2.",
            )

    def recast(self, dtype: DTypeLike) -> Pointer:
        self.check_whole_byte()
        return define(Pointer.unknown(as_dtype(dtype), self.origin, self.alignment), "alias", self)

    def require_aligned(self, alignment: int) -> Pointer:
        """The same pointer, known to be a multiple of so many bytes. The kernel traps if it is not."""
        if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
            raise KernelError(f"an alignment is a compile-time power of two, not {alignment!r}")
        if self.alignment >= alignment:
            return self
        check(self.address() % alignment == 0, f"this address in `{self.origin}` must be a multiple of {alignment}")
        return define(Pointer.unknown(self.dtype, self.origin, alignment), "alias", self)

    def address(self) -> Scalar:
        """The address within the pointer's own space: 32 bits for shared memory, else 64."""
        self.check_whole_byte()
        return define((Uint32 if self.space is Space.SHARED else Uint64).unknown(self.alignment), "address", self)

    def __repr__(self) -> str:
        return f"Pointer({self.dtype}, {self.space} `{self.origin}`, aligned to {self.alignment})"


def _bytes_at(pointer: Pointer) -> Pointer:
    return define(Pointer.unknown(Uint8, pointer.origin, pointer.alignment), "alias", pointer)


def as_index(number: Any, origin: Origin) -> Scalar:
    """A signed integer wide enough that no offset into `origin` overflows."""
    index = as_scalar(number)
    if not isinstance(index, Integer | Bool):
        raise KernelError(f"an index must be an integer, not {type(index)}")
    return convert(index, Int64 if index.bits == 64 and origin.space is Space.GLOBAL else origin.index_type)


def _is_whole_bytes(pointer: Pointer, offset: int, count: int) -> bool:
    return pointer.half is None and offset % 2 == count % 2 == 0


def _half_byte(pointer: Pointer) -> tuple[Pointer, Any]:
    """The byte that holds a 4-bit element, and the shift to it."""
    return _bytes_at(pointer), 0 if pointer.half is None else Uint8(pointer.half) * 4


def _write_halves(pointer: Pointer, values: Sequence[Scalar], offset: int) -> None:
    if _is_whole_bytes(pointer, offset, len(values)):
        return write(_bytes_at(pointer), reinterpret(values, Uint8), offset // 2)
    if pointer.space is not Space.REGISTER:
        raise KernelError(
            f"this writes half a byte of `{pointer.origin}`, which would race with a write of the other half",
            builder().source,
            "Store 4-bit elements in neighbouring pairs that start at an even index.",
        )
    for index, value in enumerate(values):
        byte, shift = _half_byte(pointer + (offset + index))
        byte[0] = byte[0] & Uint8(0xF0) >> shift | code_of(value) << shift


def read(pointer: Pointer, offset: int = 0, count: int = 1) -> list[Scalar]:
    """One access to `count` neighbouring elements, which the caller has proved aligned."""
    if pointer.dtype.bits == 4:
        if _is_whole_bytes(pointer, offset, count):
            return reinterpret(read(_bytes_at(pointer), offset // 2, count // 2), pointer.dtype)
        places = (_half_byte(pointer + (offset + index)) for index in range(count))
        return [from_code(byte[0] >> shift, pointer.dtype) for byte, shift in places]
    stored = Uint8 if pointer.dtype is Bool else pointer.dtype
    value = define(scalar_or_vector(stored, count), "read", pointer, offset=offset)
    return [convert(element, pointer.dtype) for element in unpack(value)]


def write(pointer: Pointer, values: Sequence[Scalar], offset: int = 0) -> None:
    if pointer.dtype.bits == 4:
        return _write_halves(pointer, values, offset)
    stored = [convert(value, Uint8) for value in values] if pointer.dtype is Bool else values
    emit("write", (pointer, pack(stored)), offset=offset)


def allocate(space: Space, dtype: DType, count: int, alignment: int, name: str) -> Pointer:
    origin = Origin(name, space, size_bytes=-(-count * storage_bits(dtype) // 8))
    return define(Pointer.unknown(dtype, origin, alignment), "allocate", count=count)


def shared_offsets(module: Module) -> dict[Origin, int]:
    """Where each shared allocation starts. In a scope the most strictly aligned go first, to lose little to padding."""
    allocations = (op for op in walk(module.body) if op.name == "allocate")
    placed = {op.results[0].origin: op.attrs["start"] for op in allocations if "start" in op.attrs}
    if placed:  # by the lowering
        return placed
    scopes, offsets = Scopes(module), {}
    kept = [pointer for scope in scopes.all for pointer in scope.pointers if not scopes.is_reused(pointer.origin)]
    ends: dict[Scope | None, int] = {None: 0}
    for scope in scopes.all:
        end = ends[scope.parent]
        own = [pointer for pointer in scope.pointers if scopes.is_reused(pointer.origin)] if scope.parent else kept
        for pointer in sorted(own, key=lambda pointer: -pointer.alignment):
            offsets[pointer.origin] = -(-end // pointer.alignment) * pointer.alignment
            end = offsets[pointer.origin] + pointer.origin.size_bytes
        ends[scope] = end
    return offsets


def shared_bytes(module: Module) -> int:
    return max((start + (origin.size_bytes or 0) for origin, start in shared_offsets(module).items()), default=0)


class Variable:
    """A mutable cell for scalars or pointers that are like `prototype`."""

    def __init__(self, prototype: Scalar | Pointer) -> None:
        self.prototype = prototype

    def get(self) -> Scalar | Pointer:
        like = self.prototype
        if isinstance(like, Pointer):
            return define(Pointer.unknown(like.dtype, like.origin, like.alignment), "get", variable=self)
        return define(type(like).unknown(like.divisor, like.low, like.high), "get", variable=self)

    def set(self, value: Any) -> None:
        if isinstance(value, Pointer):
            value.check_whole_byte()
        stored = value if isinstance(self.prototype, Pointer) else convert(value, type(self.prototype))
        emit("set", (stored,), variable=self)
