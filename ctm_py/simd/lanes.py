"""The few things that a warp does, in a kernel and in NumPy.

A *slot* is one value in each lane: a run-time scalar in a kernel, and an array of 32 outside.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cute_ir import KernelError
from cute_ir.ir.core import is_building, when
from cute_ir.ir.memory import Variable
from cute_ir.types import arithmetic
from cute_ir.types.dtypes import Bool, as_dtype

from ..intrinsics import block, warp


class _DeviceLanes:
    error: type[Exception] = KernelError
    where = staticmethod(arithmetic.select)
    shuffle = staticmethod(warp.shuffle)
    any = staticmethod(warp.any)

    def lane(self) -> Any:
        if block.size() % warp.SIZE:
            raise KernelError(f"Simd needs whole warps, but the block has {block.size()} threads")
        return warp.lane()

    def converted(self, slots: Sequence[Any], dtype: Any = None) -> Sequence[Any]:
        return arithmetic.convert_all(slots, as_dtype(dtype) if dtype else arithmetic.common_type(*slots))

    def uniform(self, slot: Any) -> Any:
        """The number that every lane of the slot holds."""
        return slot

    def size(self, memory: Any) -> Any:
        if len(memory.shape) != 1:
            raise self.error(f"Simd reads and writes tensors of one axis, not {len(memory.shape)}. Slice it first.")
        return memory.size

    def gather(self, memory: Any, index: Any, active: Any, fill: Any) -> Any:
        value = Variable(memory.dtype.unknown())
        value.set(fill)
        with when(Bool(active)):
            value.set(memory[index])
        return value.get()

    def scatter(self, memory: Any, index: Any, active: Any, value: Any) -> None:
        with when(Bool(active)):
            memory[index] = value


class _HostLanes:
    error: type[Exception] = ValueError
    where = staticmethod(np.where)
    any = staticmethod(np.any)
    size = _DeviceLanes.size

    def lane(self) -> Any:
        return np.arange(warp.SIZE, dtype=np.int32)

    def shuffle(self, slot: Any, source_lane: Any) -> Any:
        return slot[np.broadcast_to(source_lane, warp.SIZE) % warp.SIZE]

    def converted(self, slots: Sequence[Any], dtype: Any = None) -> Sequence[Any]:
        if dtype is None and not isinstance(slots[0], np.ndarray):
            dtype = arithmetic.common_type(*slots)
        return [
            np.broadcast_to(slot, warp.SIZE).astype(as_dtype(dtype).numpy if dtype else slot.dtype) for slot in slots
        ]

    def uniform(self, slot: Any) -> Any:
        return slot[0]

    def gather(self, memory: Any, index: Any, active: Any, fill: Any) -> Any:
        values = np.full(warp.SIZE, fill, memory.dtype)
        values[active] = memory[index[active]]
        return values

    def scatter(self, memory: Any, index: Any, active: Any, value: Any) -> None:
        memory[index[active]] = value[active]


_DEVICE, _HOST = _DeviceLanes(), _HostLanes()


def lanes() -> Any:
    return _DEVICE if is_building() else _HOST
