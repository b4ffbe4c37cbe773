"""Allocation of shared memory and registers, and the addresses of elements."""

from __future__ import annotations

from typing import Any, cast

from cute_ir import KernelError
from cute_ir.ir.memory import Pointer, Space, allocate
from cute_ir.ir.views import slice_view
from cute_ir.lowering.accesses import element_address
from cute_ir.source import current_source
from cute_ir.types.dtypes import as_dtype, storage_bits
from cute_ir.types.hints import DTypeLike
from cute_layout.hints import Point

from ..hints import Memory

_LARGEST_ALIGNMENT = 1024
_MOST_THREAD_BYTES = 512 << 10  # CUDA's limit on local memory


def name_in_source(default: str) -> str:
    """The variable that the user's current line assigns to, for reports."""
    source = current_source()
    return (source and source.assigned_name) or default


def _allocate(space: Space, dtype: Any, count: int, alignment: int, name: str | None) -> Pointer:
    element = as_dtype(dtype)
    if type(count) is not int or count < 0:
        raise KernelError(f"the size of an allocation in {space} memory must be a compile-time integer, not {count!r}")
    if alignment & (alignment - 1) or not 0 < alignment <= _LARGEST_ALIGNMENT:
        raise KernelError(f"an alignment is a power of two up to {_LARGEST_ALIGNMENT}, not {alignment}")
    if space is Space.REGISTER and count * storage_bits(element) > 8 * _MOST_THREAD_BYTES:
        raise KernelError(
            f"a thread has at most {_MOST_THREAD_BYTES >> 10} KiB of its own, too few for {count:,} of {element}",
            remedy="Keep them in a tensor that the kernel takes.",
        )
    return allocate(
        space, element, count, max(alignment, storage_bits(element) // 8), name or name_in_source(str(space))
    )


def allocate_shared(dtype: DTypeLike, count: int, alignment: int = 16, name: str | None = None) -> Pointer:
    """Shared memory for the life of the block, or of the `shared_scope` around it. The launch is sized to hold it."""
    return _allocate(Space.SHARED, dtype, count, alignment, name)


def allocate_registers(dtype: DTypeLike, count: int, name: str | None = None) -> Pointer:
    """This thread's own memory, which stays in registers as long as every index into it is a compile-time one."""
    return _allocate(Space.REGISTER, dtype, count, 16, name)


def pointer_to(memory: Memory, index: Point = 0) -> Pointer:
    """The address of `memory[index]`, for a pointer or a tensor. It follows the tensor's swizzle."""
    if isinstance(memory, Pointer):
        return memory + cast(int, index)
    if not hasattr(memory, "_view"):
        raise KernelError(f"expected a tensor or a pointer, not {type(memory).__name__}")
    view = slice_view(memory._view, memory._checked(index))  # type: ignore[attr-defined]
    pointer, offset = element_address(view, view.pointer, view.offset)
    return pointer + offset


def writable_pointer_to(memory: Memory, index: Point) -> Pointer:
    pointer = pointer_to(memory, index)
    if not (pointer.origin.writable and getattr(memory, "writable", True)):
        raise KernelError(f"`{pointer.origin}` is read-only", remedy="Annotate the parameter as cute.TensorMut.")
    return pointer
