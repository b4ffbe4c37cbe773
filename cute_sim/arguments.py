"""What a launch passes to the simulator besides arrays and numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A tensor map over `array`. `box` is in the array's axis order, and `swizzle` in bytes."""

    array: np.ndarray[Any, Any]
    box: tuple[int, ...]
    swizzle: int = 0

    def __post_init__(self) -> None:
        """Refuses what the driver's `cuTensorMapEncodeTiled` refuses."""
        array, box = self.array, self.box
        if not 1 <= array.ndim <= 5 or len(box) != array.ndim:
            raise ValueError(f"a tensor map needs 1 to 5 axes and a box of as many, not {array.shape} and {box}")
        row = box[-1] * array.itemsize
        outer = [stride for stride, extent in zip(array.strides[:-1], array.shape, strict=False) if extent > 1]
        rules = {
            "its last axis must be contiguous": array.shape[-1] <= 1 or array.strides[-1] == array.itemsize,
            "its address must be a multiple of 16 bytes": array.ctypes.data % 16 == 0,
            "its strides must be multiples of 16 bytes, and not negative": all(s >= 0 and s % 16 == 0 for s in outer),
            "each extent of the box must be from 1 to 256": all(1 <= extent <= 256 for extent in box),
            "a row of the box must be a multiple of 16 bytes": row % 16 == 0,
            "the swizzle must be 0, 32, 64 or 128 bytes": self.swizzle in (0, 32, 64, 128),
            "a row of the box must not be longer than the swizzle": not self.swizzle or row <= self.swizzle,
        }
        for rule, holds in rules.items():
            if not holds and array.size:
                given = f"shape {array.shape}, strides {array.strides}, box {box} and swizzle {self.swizzle}"
                raise ValueError(f"no tensor map has {given}: {rule}")


@dataclass(frozen=True)
class Names:
    """The source's names, for reports: one per parameter, and (name, start, bytes) within dynamic shared memory."""

    parameters: tuple[str, ...] = ()
    shared: tuple[tuple[str, int, int], ...] = ()
