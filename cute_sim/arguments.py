"""What a launch passes to the simulator besides arrays and numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A tensor map over `array`, whose last axis is contiguous. `box` is in the array's axis order, `swizzle` in bytes."""

    array: np.ndarray[Any, Any]
    box: tuple[int, ...]
    swizzle: int = 0


@dataclass(frozen=True)
class Names:
    """The source's names, for reports: one per parameter, and (name, start, bytes) within dynamic shared memory."""

    parameters: tuple[str, ...] = ()
    shared: tuple[tuple[str, int, int], ...] = ()
