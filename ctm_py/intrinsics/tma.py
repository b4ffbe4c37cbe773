"""TMA's rounding of loads, and the groups in which its stores complete, each of the warp that issued them."""

from __future__ import annotations

from cute_ir.errors import KernelError
from cute_ir.instructions import copies
from cute_ir.ir.core import builder
from cute_ir.ir.memory import Pointer, Space
from cute_ir.types.dtypes import Float32

__all__ = ["commit_stores", "load_as_tf32", "wait_stores"]


def load_as_tf32(*tensors: object) -> None:
    """Later TMA loads from these f32 arguments round to the nearest tf32, where the tensor cores would truncate."""
    for tensor in tensors:
        pointer = getattr(tensor, "pointer", None)
        if not isinstance(pointer, Pointer) or pointer.dtype is not Float32 or pointer.origin.space is not Space.GLOBAL:
            raise KernelError(f"load_as_tf32 takes tensors of f32 in global memory, not {tensor!r}")
        builder().module.loaded_as_tf32.add(pointer.origin)


def commit_stores() -> None:
    """Makes a group of the stores issued since the last one."""
    copies.BULK_COMMIT()


def wait_stores(pending: int = 0, reads_only: bool = False) -> None:
    """Waits until at most `pending` groups are unfinished, or with `reads_only` still reading shared memory."""
    copies.bulk_wait(pending.__index__(), reads_only)()
